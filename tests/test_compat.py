"""Each private name that we lean on still exists and still means what we take it to."""

import ast
import copy
import ctypes
import inspect
import re
from pathlib import Path

import pytest
import torch
import transformers
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from disco_kernels import compat
from tests.support import tiny_model, tokens

SOURCE = Path(compat.__file__).parent


def is_assigned(node):
    return isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store)


def test_no_other_module_has_a_private_name_of_its_own():
    public = {"_replace", "_asdict", "_make", "_fields", "_getframe"}  # documented, despite the underscore
    for path in set(SOURCE.rglob("*.py")) - {SOURCE / "compat.py"}:
        nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
        ours = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        ours |= {getattr(node, "attr", None) or node.id for node in nodes if is_assigned(node)}
        used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        used |= {node.name for node in nodes if isinstance(node, ast.alias)}
        assert {name for name in used if re.match("_[a-zA-Z]", name)} <= public | ours, path


def test_a_modules_parts():
    module = nn.Sequential(linear := nn.Linear(2, 2))
    assert compat.children_of(module) == {"0": linear} and compat.parameters_of(linear)["weight"] is linear.weight
    assert compat.with_child(module, "0", abs)(-1) == 1 and module[0] is linear
    assert compat.uncompiled(torch.compile(module)) is module is compat.uncompiled(module)


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"])
def test_hooks(kind):
    module = nn.Linear(2, 2)
    with getattr(module, f"register_{kind}")(print):
        assert compat.has_hooks(module) and compat.forward_hooks(module) == (print,) * kind.startswith("forward")
    assert not compat.has_hooks(module)
    if kind.startswith("forward"):
        with getattr(nn.modules.module, f"register_module_{kind}")(print):
            assert compat.has_global_hooks()
    with module.register_forward_pre_hook(print, with_kwargs=True):
        assert compat.has_hook_on_keywords(module)
    assert {"self", "kwargs"} <= set(compat.MODULE_CALL.co_varnames + compat.MODULE_CALL.co_cellvars)


def test_what_is_watching():
    checks, seen = (
        [compat.is_transformed, compat.has_forward_gradients, compat.has_dispatch_mode, compat.has_tracing_mode],
        [],
    )

    def look(x):
        seen.append([check.__name__ for check in checks if check()] + ["functional"] * compat.is_functional(x))
        return x + 1

    x = torch.ones(2)
    look(x)
    torch.func.functionalize(look)(x)
    with forward_ad.dual_level():
        look(x)
    with FlopCounterMode(display=False):
        look(x)
    make_fx(look)(x)
    assert seen == [
        [], ["is_transformed", "functional"], ["has_forward_gradients"], ["has_dispatch_mode"],
        ["has_dispatch_mode", "has_tracing_mode"],
    ]  # fmt: skip
    with torch.autocast("cpu"):
        assert compat.is_autocast_on(x.device)
    assert not compat.is_autocast_on(torch.device("meta"))


def test_compiled_code():
    with pytest.raises(RuntimeError, match="our words"):
        compat.assert_on_device(torch.tensor(False), "our words")
    graphs = []
    compiled = torch.compile(lambda x: x * 2, backend=lambda graph, inputs: graphs.append(graph) or graph)
    for length in 2, 3:
        compat.mark_dynamic(x := torch.ones(length), 0)
        compiled(x)
    assert len(graphs) == 1


def test_libraries(tmp_path):
    assert ctypes.CDLL(compat.torch_library_path()) and compat.onednn_has_bfloat16() in (True, False)
    x, linear = torch.randn(3, 8), nn.Linear(8, 4).requires_grad_(False)
    torch.testing.assert_close(compat.onednn_linear(x, linear.weight, linear.bias), linear(x))
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        assert compat.default_store().add("count", 2) == 2
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.gpu
def test_cuda():
    compat.free_cublas_workspaces()
    assert compat.raw_stream(0) == torch.cuda.current_stream(0).cuda_stream
    with pytest.raises(RuntimeError):  # it exists, and nothing is being captured
        compat.stop_allocating_to(torch.cuda.graph_pool_handle())


def test_accelerate():
    module = add_hook_to_module(nn.Linear(2, 2), hook := AlignDevicesHook("cpu"))
    assert compat.device_hook(module) is hook and getattr(module, compat.WRAPPED_FORWARD).__func__ is nn.Linear.forward


def test_transformers(monkeypatch):
    model, configs = tiny_model(attention="sdpa"), []
    assert compat.attention_name(model.config) == "sdpa"
    compat.use_eager_code(config := copy.deepcopy(model.config))
    assert compat.attention_name(config) == "eager"
    assert all(hasattr(transformers.GenerationMixin, name) for name in compat.GENERATION_STEPS)
    monkeypatch.setattr(
        type(model), compat.SAMPLE, lambda *_, generation_config, **__: configs.append(generation_config), raising=True
    )
    model.generate(tokens(1, 2), max_new_tokens=1, pad_token_id=3)
    assert compat.pad_token(configs[0]) == 3
    assert not compat.is_hub_kernel(model) and not compat.has_device_mesh(model) and compat.hub_revision(config) is None
    assert any("_device_mesh" in inspect.getsource(base) for base in type(model).__mro__[1:-1])
