import pytest
import torch
from transformers import pipeline

import disco_kernels as dk
from tests.support import hooked, random_steering

pytestmark = [pytest.mark.hub, pytest.mark.usefixtures("no_grad")]


def test_logits_agree_with_pyvene(smollm):
    import pyvene

    model, tokenizer = smollm
    inputs, steering = tokenizer("What will tomorrow bring?", return_tensors="pt"), random_steering(model)
    sites = [
        {
            "layer": layer,
            "component": component,
            "intervention_type": pyvene.AdditionIntervention,
            "source_representation": (strength * steering.vectors[space] * steering.masks[space][..., None])[
                layer
            ].flatten(),
        }
        for layer in range(model.config.num_hidden_layers)
        for space, component, strength in (("q", "query_output", 0.5), ("v", "value_output", 0.05))
    ]
    peer = pyvene.IntervenableModel(pyvene.IntervenableConfig(sites), model)
    truth = peer(inputs, unit_locations={"base": list(range(inputs.input_ids.shape[1]))})[1].logits
    peer._remove_forward_hooks()
    assert (truth - model(**inputs).logits).abs().max() > 1
    with dk.steer(model, steering, q=0.5, v=0.05):
        torch.testing.assert_close(model(**inputs).logits, truth, rtol=1e-4, atol=3e-4)


def test_pipeline(smollm):
    model, tokenizer = smollm
    steering = random_steering(model)
    generator = pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")

    def answer():
        return generator([{"role": "user", "content": "Name a colour."}], max_new_tokens=8, do_sample=False)

    with hooked(model, steering, v=0.3):
        truth = answer()
    with dk.steer(model, steering, v=0.3):
        assert answer() == truth
    assert answer() != truth
