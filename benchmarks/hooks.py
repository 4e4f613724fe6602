"""The usual way to steer: forward hooks under ``model.generate``. None of our kernels is loaded from here."""

import copy

import torch

import disco_kernels as dk


def twin(model):
    """Other modules on the same weights, so that contenders differ in nothing else."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def random_steering(model):
    config = model.config
    heads = {"q": config.num_attention_heads, "v": config.num_key_value_heads}
    return dk.Steering({s: 0.1 * torch.randn(config.num_hidden_layers, n, config.head_dim) for s, n in heads.items()})


def with_hooks(model, steering, strength=None):
    """A twin with hooks. ``strength`` is a list whose one entry, ``[rows, 1, 1]``, can be swapped between calls."""
    assert not hasattr(model.model, "disco_state"), "a peer must not run our code"
    model = twin(model)
    for index, layer in enumerate(model.model.layers):
        for space, vectors in steering.vectors.items():
            offset = vectors[index].flatten().to(model.device, model.dtype)
            getattr(layer.self_attn, f"{space}_proj").register_forward_hook(
                (lambda _, __, y, o=offset: y + o)
                if strength is None
                else (lambda _, __, y, o=offset: torch.addcmul(y, strength[0], o))
            )
    return model


def exactly(new, ids):
    lengths = {"max_new_tokens": new, "min_new_tokens": new}
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "do_sample": False, "pad_token_id": 0, **lengths}
