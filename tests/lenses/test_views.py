import numpy as np
import pytest
import torch

import disco_kernels as dk
from disco_kernels.data.texts import Sample
from tests.lenses.test_lens import streams
from tests.lenses.test_tuned import TEXT
from tests.support import DEVICE, FAMILIES, assert_same, editing, random_steering, tiny_model, tiny_tokenizer, tokens

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("space", ["v", "head_out"])
def test_a_head_writes_what_steering_it_adds(family, space):
    model, ids, outputs = tiny_model(family, attention_bias=True), tokens(1, 3), []
    steering, layer = random_steering(model, spaces=[space]), model.model.layers[1]
    steering.vectors[space][0, 0] = 0
    offset = torch.zeros_like(steering.vectors[space][1])
    offset[1] = steering.vectors[space][1, 1]
    for strength in (0, 1):
        with (
            editing(layer, space, lambda x, s=strength: x + s * offset.flatten().to(x)),
            editing(layer, "attn_out", lambda x: outputs.append(x[0, -1]) or x),
        ):
            model(ids)
    write = outputs[1] - outputs[0]
    logits = model.lm_head(
        model.model.norm(layer.post_attention_layernorm(write) if "gemma" in family else write)
    ).cpu()
    found = dk.value_tokens(model, steering, top_k=4, space=space)
    assert torch.equal(found.promoted[1, 1], logits.topk(4).indices)
    assert torch.equal(found.suppressed[1, 1], logits.topk(4, largest=False).indices)
    assert_same(found.suppressed_logits[1, 1], logits.topk(4, largest=False).values)
    assert_same(found.lengths[1, 1], write.norm().cpu())
    assert not found.promoted_logits[0, 0].any()


@pytest.mark.parametrize("family", FAMILIES)
def test_the_shift_is_the_attention_of_a_model_steered_in_one_layer(family):
    model, ids = tiny_model(family), tokens(1, 9)
    steering = random_steering(model)
    shift = dk.attention_shift(model, ids, steering.at(q=2.0), position=6)
    for index, layer in enumerate(model.model.layers):
        offset = 2 * (steering.vectors["q"] * steering.masks["q"][..., None])[index].flatten().to(DEVICE)
        assert_same(shift.before[index], model(ids, output_attentions=True).attentions[index][0, :, 6, :7].cpu())
        with editing(layer, "q", offset.add):
            assert_same(shift.after[index], model(ids, output_attentions=True).attentions[index][0, :, 6, :7].cpu())
    assert torch.equal(shift.moved > 0, steering.masks["q"])


def test_equation_6_holds_without_rope():
    model, ids, keys = tiny_model(), tokens(1, 5), []
    model.model.rotary_emb.inv_freq.zero_()
    steering = dk.Steering(random_steering(model).vectors)
    with editing(model.model.layers[1], "k", lambda k: keys.append(k[0].view(5, 2, 32).cpu()) or k):
        model(ids)
    shift = dk.attention_shift(model, ids, steering, q=0.5)
    factor = (0.5 * keys[0][:, 1] @ steering.vectors["q"][1, 3] / 32**0.5).exp()
    assert_same(shift.after[1, 3], shift.before[1, 3] * factor / (shift.before[1, 3] @ factor))


def test_diagnostics_agree_with_numpy():
    model, tokenizer = tiny_model("gemma2"), tiny_tokenizer()
    model.model.embed_tokens.weight[:, 3] *= 1000  # a rogue dimension
    found = dk.diagnose(model, tokenizer, TEXT, tokens=1280, window=16)
    every = torch.from_numpy(Sample(tokenizer, TEXT, 2**22, 0).windows(16, 80))
    covariances = [np.cov(s.flatten(0, 1).double().cpu().numpy().T) for s in streams(model, every.to(DEVICE))]
    trimmed = [(u[:, 2:] * s[2:]) @ u[:, 2:].T for u, s, _ in map(np.linalg.svd, covariances)]
    for ours, matrices in (found.similarity, covariances), (found.similarity_without_top, trimmed):
        flat = np.stack([m.ravel() / np.linalg.norm(m) for m in matrices])
        np.testing.assert_allclose(ours, flat @ flat.T, atol=1e-4)
    assert found.similarity[0, 2] > 0.99 > found.similarity_without_top[0, 2]
    assert_same(found.kl["Normed Lens"], dk.NormedLens(model).read(every).mean_kl)
    norms, seen = (
        np.linalg.norm(model.lm_head.weight.cpu(), axis=1),
        np.unique(tokenizer(TEXT)["input_ids"][1:], return_counts=True),
    )
    assert found.longest(3).tolist() == np.argsort(-norms)[:3].tolist() and found.tokens == 1280
    assert found.frequency_correlation == pytest.approx(np.corrcoef(norms[seen[0]], np.log(seen[1]))[0, 1], abs=1e-5)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda m, s: dk.value_tokens(m, s, space="q"), "only 'v'"),
        (lambda m, s: dk.value_tokens(m, s.only("q")), "no 'v' vectors"),
        (lambda m, s: dk.attention_shift(m, tokens(1, 3), s), "stores no 'q' strength"),
        (lambda m, s: dk.attention_shift(m, tokens(2, 3), s, q=1), "one prompt"),
        (lambda m, s: dk.attention_shift(m, tokens(1, 3), s, q=1, position=3), "position"),
        (lambda m, s: dk.diagnose(m, tiny_tokenizer(), TEXT, [dk.LogitLens(tiny_model())]), "another model"),
    ],
)
def test_bad_input(call, cause):
    with pytest.raises(ValueError, match=cause):
        call(model := tiny_model(), random_steering(model))
