import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import disco_kernels as dk
from tests.support import BACKENDS, FAMILIES, assert_same, hooked, padded, random_steering, tiny_model, tokens


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_gradients_equal_those_of_hooks(family, backend, checkpointing):
    model, inputs = tiny_model(family).train(), padded([7, 4], "right")
    inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    steering, strength = random_steering(model), torch.tensor([0.5, -1.0], requires_grad=True)
    leaves = [*model.parameters(), strength, *(vectors.requires_grad_() for vectors in steering.vectors.values())]
    with hooked(model, steering, q=1.0, v=strength):
        truth = torch.autograd.grad(model(**inputs).loss, leaves)
    if checkpointing:
        model.gradient_checkpointing_enable()
    with dk.steer(dk.patch(model, backend), steering, q=1.0, v=strength):
        loss = model(**inputs).loss
    assert_same(torch.autograd.grad(loss, leaves), truth)  # after the block, so recomputation must remember it


def test_equal_strengths_have_gradients_of_their_own():
    model, ids = tiny_model(), tokens(3, 5)
    steering, strength = random_steering(model), torch.ones(3, requires_grad=True)
    with hooked(model, steering, v=strength):
        truth = torch.autograd.grad(model(ids, labels=ids).loss, strength)
    with dk.steer(model, steering, v=strength):
        assert_same(torch.autograd.grad(model(ids, labels=ids).loss, strength), truth)


def test_recomputing_in_another_thread_ignores_that_threads_block():
    model, ids = tiny_model().train(), tokens(1, 5)
    steering, weight = random_steering(model), model.model.embed_tokens.weight
    with hooked(model, steering, v=1.0):
        truth = torch.autograd.grad(model(ids, labels=ids).loss, weight)
    model.gradient_checkpointing_enable()

    def backward(loss):
        with dk.steer(model, steering, v=-2.0):
            return torch.autograd.grad(loss, weight)

    with dk.steer(model, steering, v=1.0), ThreadPoolExecutor(1) as pool:
        assert_same(pool.submit(backward, model(ids, labels=ids).loss).result(), truth)


def test_vectors_are_learned_inside_one_block():
    model, ids = tiny_model().requires_grad_(False), tokens(2, 6)
    vectors = torch.zeros(2, 2, 32, requires_grad=True)
    optimiser, losses = torch.optim.Adam([vectors], lr=0.1), []
    with dk.steer(model, dk.Steering({"v": vectors}), v=1.0):
        for _ in range(15):
            losses.append(model(ids, labels=ids).loss)
            optimiser.zero_grad()
            losses[-1].backward()
            optimiser.step()
    assert losses[-1] < losses[0] - 0.5


@pytest.mark.parametrize("backend", BACKENDS[:2])
def test_a_strength_set_before_the_backward_pass_does_not_reach_it(backend):
    model, ids = tiny_model().train(), tokens(1, 5)
    steering, weight = random_steering(model), model.model.embed_tokens.weight
    with hooked(model, steering, q=1.0):
        truth = torch.autograd.grad(model(ids, labels=ids).loss, weight)
    model.gradient_checkpointing_enable()
    with dk.steer(dk.patch(model, backend), steering, q=1.0) as live:
        loss = model(ids, labels=ids).loss
        live.set(q=-3.0)
        assert_same(torch.autograd.grad(loss, weight), truth)


def test_attention_dropout_applies_only_in_training():
    model, ids = dk.patch(tiny_model(attention_dropout=0.5)), tokens(1, 9)
    assert torch.equal(model(ids).logits, model(ids).logits)
    assert not torch.equal(model.train()(ids).logits, model(ids).logits)


def test_recomputing_after_a_borrowed_patch_is_gone_names_the_cause():
    model, ids = tiny_model().train(), tokens(1, 5)
    model.gradient_checkpointing_enable()
    with dk.steer(model, random_steering(model), v=1.0):
        loss = model(ids, labels=ids).loss
    with pytest.raises(RuntimeError, match="no longer patched"):
        loss.backward()


@pytest.mark.parametrize("one_block", [False, True])
def test_a_sum_of_a_learned_and_a_fixed_steering_trains_as_hooks_do(one_block, tmp_path):
    model, ids = tiny_model().requires_grad_(False), tokens(2, 5)
    fixed, learned, truth = random_steering(model, 1).at(q=0.5, v=1), *(random_steering(model, 2, "v") for _ in "ab")
    optimiser = torch.optim.SGD([each.vectors["v"].requires_grad_() for each in (learned, truth)], lr=5)
    total = (learned.at(v=2) + fixed + fixed).only("q", "v").at(q=1, v=1)
    truth_model = tiny_model().requires_grad_(False)
    with dk.steer(model, total) if one_block else contextlib.nullcontext():
        for _ in range(3):
            with contextlib.nullcontext() if one_block else dk.steer(model, total):
                model(ids, labels=ids).loss.backward()
            with hooked(truth_model, truth, v=2.0), hooked(truth_model, fixed, q=1.0, v=2.0):
                truth_model(ids, labels=ids).loss.backward()
            assert_same(learned.vectors["v"].grad, truth.vectors["v"].grad)
            optimiser.step()
            optimiser.zero_grad()
    total.save(tmp_path / "sum")
    parts = [2 * each.vectors["v"].detach() * each.masks["v"][..., None] for each in (truth, fixed)]
    assert_same(dk.Steering.load(tmp_path / "sum").vectors["v"], sum(parts))
