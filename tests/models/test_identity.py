import json

import pytest
import torch

import disco_kernels as dk
from disco_kernels.models.identity import difference, identify, model_digest
from tests.support import ALL_FAMILIES, hooked, random_steering, tiny_model, with_lora

pytestmark = pytest.mark.usefixtures("no_grad")


def recorded(model):
    return json.loads(json.dumps(identify(model, run=True)))


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_a_model_is_itself_when_patched_steered_renamed_or_rounded(family):
    identity, model = recorded(tiny_model(family)), tiny_model(family)
    model.config.name_or_path = "elsewhere"
    with dk.steer(model.train(), random_steering(model), v=2.0):
        assert difference(identity, identify(model, run=True)) is None and model.training
        assert model_digest(model) == model_digest(tiny_model(family))
    for rounded in tiny_model(family).half(), tiny_model(family).bfloat16(), tiny_model(family).bfloat16().float():
        assert difference(identity, identify(rounded)) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_any_one_number_and_any_order_of_rows_or_columns_tell(dtype):
    model = tiny_model().to(dtype)
    identity, digest = recorded(model), model_digest(model)
    for name, weight in model.model.named_parameters():
        kept = weight.clone()
        edited = kept.flatten().index_fill(0, torch.randint(weight.numel(), (1,), device=kept.device), 7)
        for changed in edited.view_as(kept), kept.roll(1, 0), kept.roll(1, -1):
            weight.copy_(changed)
            assert difference(identity, identify(model)) == f"its {name} differs" and model_digest(model) != digest
        weight.copy_(kept)


def test_settings_and_hooks_tell():
    identity = recorded(model := tiny_model("gemma2"))
    assert difference(identity, identify(tiny_model("gemma2", sliding_window=300))) == "its sliding_window differs"
    with hooked(model, random_steering(model), v=0.01):
        assert "different results" in difference(identity, identify(model, run=True))


def test_an_adapters_choice_scale_and_switch_tell():
    model = with_lora(tiny_model(), "a", "b")
    identity, digests = recorded(model), {model_digest(model)}

    def differs():
        digests.add(model_digest(model))
        return difference(identity, identify(model)) == "its adapter differs"

    with model.disable_adapter():
        assert differs()
    model.set_adapter("b")
    assert differs()
    model.set_adapter("a")
    assert not differs()
    model.get_decoder().layers[1].mlp.up_proj.scale_layer(1.001)
    assert differs() and len(digests) == 4
