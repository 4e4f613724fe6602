"""Whatever is wrong with a kernel or the machine, "auto" gives the right result and says so once."""

import copy
import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

pytest.importorskip("triton")

import triton

import disco_kernels as dk
from disco_kernels.kernels.triton import attention, common, layer, qkv
from disco_kernels.ops import backends, choice, machine, proofs, verdicts
from disco_kernels.ops.layer import gate
from tests.card import restart, slow_path_warnings
from tests.support import DEVICE, assert_same, hooked, random_steering, tiny_model, tokens

pytestmark = pytest.mark.usefixtures("card", "no_grad")
WITH_LOGITS = {"return_dict_in_generate": True, "output_logits": True, "max_new_tokens": 2}


def warnings_of_a_job_that_is_right():
    model, ids = tiny_model(num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1), tokens(1, 6)
    with hooked(model, steering := random_steering(model), q=1.0, v=0.5):
        truth = model.generate(ids, **WITH_LOGITS).logits
    with slow_path_warnings() as caught, dk.steer(model, steering, q=1.0, v=0.5, accelerate=False):
        assert_same(model.generate(ids, **WITH_LOGITS).logits, truth)
        assert_same(dk.generate(model, ids, **WITH_LOGITS).logits, truth)
    return model, caught


def planted_gate(monkeypatch, change=lambda result: result):
    """Returns the rows of each launch."""
    rows, real = [], layer.gate
    monkeypatch.setattr(layer, "gate", lambda *arguments: rows.append(len(arguments[0])) or change(real(*arguments)))
    return rows


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


def gates_rightly(width=8):
    x = torch.linspace(-2, 2, 5 * width, device=DEVICE).view(5, width)
    assert_same(gate(x, x + 1, "SILU", "auto", graphed=True), F.silu(x) * (x + 1))


def stored(folder):
    return sorted(path.suffix for path in folder.glob("proofs/*/*"))


def test_a_wrong_kernel(monkeypatch):
    real = attention.attend
    monkeypatch.setattr(attention, "attend", lambda *arguments, **options: 1.01 * real(*arguments, **options))
    model, (warning,) = warnings_of_a_job_that_is_right()
    assert "no Triton attention kernel, because it was off by 0.01" in warning
    restart()
    assert [each.lost for each in dk.explain(model).obstacles] == ["Triton attention kernel"]


@pytest.mark.parametrize("modules", [[qkv], [qkv, attention, layer]], ids=["one kernel", "every kernel"])
def test_a_launch_failure(monkeypatch, modules):
    for module in modules:
        monkeypatch.setattr(module, "launch", raising(RuntimeError("Triton Error [CUDA]: invalid argument")))
    _, (warning,) = warnings_of_a_job_that_is_right()
    assert "failed to compile or launch (RuntimeError: Triton Error [CUDA]: invalid argument)" in warning


def test_a_missing_compiler_until_it_is_installed(monkeypatch, tmp_path, card):
    def build(_):
        triton.runtime.build.compile_module_from_src("", "launcher")

    with monkeypatch.context() as without:
        without.setenv("PATH", str(tmp_path))
        without.setenv("TRITON_CACHE_DIR", str(tmp_path))
        without.delenv("CC", raising=False)
        without.setattr(type(triton.runtime.driver), "active", property(build))
        without.setattr(backends, "_triton_obstacle", lambda device: backends._launcher_failure())
        _, (warning,) = warnings_of_a_job_that_is_right()
    assert (
        "Failed to find C compiler" in warning and "Install a C compiler" in warning and ".failed" not in stored(card)
    )
    restart()
    rows = planted_gate(monkeypatch)
    gates_rightly()
    assert rows == [3, 5]


def test_a_proof_is_run_once_on_a_card_and_again_after_an_upgrade(monkeypatch):
    rows = planted_gate(monkeypatch)
    gates_rightly()
    gates_rightly()
    restart()
    gates_rightly()
    assert rows == [3, 5, 5, 5]
    gates_rightly(width=16)
    assert rows[4:] == [3, 5]
    for name in "driver", "torch", "triton", "kernels":
        monkeypatch.setitem(machine.versions(), name, "another")
        restart()
        rows.clear()
        gates_rightly()
        assert rows == [3, 5]


def test_a_failure_is_remembered_and_each_process_is_told(monkeypatch):
    rows = planted_gate(monkeypatch, lambda result: result * torch.nan)
    for _ in range(2):
        with slow_path_warnings() as caught:
            gates_rightly()
            gates_rightly()
        assert rows == [3] and len(caught) == 1
        restart()


def test_a_call_that_has_been_launched_asks_for_no_proof(monkeypatch):
    gates_rightly()
    monkeypatch.setattr(proofs, "prove", raising(AssertionError()))
    gates_rightly()


def test_a_backend_that_is_named_runs_unproven(monkeypatch):
    rows, x = planted_gate(monkeypatch, torch.zeros_like), torch.ones(5, 8, device=DEVICE)
    assert not gate(x, x, "SILU", "triton", graphed=True).any() and rows == [5]


@pytest.mark.parametrize(
    ("error", "warnings"),
    [
        (torch.OutOfMemoryError("CUDA out of memory"), 0),
        (RuntimeError("CUDA_ERROR_OUT_OF_MEMORY"), 0),
        (OSError(28, "No space left on device"), 1),
        (subprocess.CalledProcessError(1, "gcc"), 1),
        (RuntimeError("Failed to find C compiler."), 1),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_passing_trouble_is_no_verdict(monkeypatch, card, error, warnings):
    with monkeypatch.context() as troubled, slow_path_warnings() as caught:
        troubled.setattr(layer, "launch", raising(error))
        gates_rightly()
    assert len(caught) == warnings and not stored(card)
    if warnings:
        restart()
    gates_rightly()
    assert stored(card) == [".proven"]


def test_ctrl_c_is_no_verdict(monkeypatch, card):
    with monkeypatch.context() as troubled, pytest.raises(KeyboardInterrupt):
        troubled.setattr(layer, "launch", raising(KeyboardInterrupt()))
        gates_rightly()
    assert not stored(card)
    with ThreadPoolExecutor(1) as pool:  # so the lock was given back
        pool.submit(gates_rightly).result(timeout=60)
    assert stored(card) == [".proven"]


def test_a_proven_kernel_that_can_no_longer_be_launched(monkeypatch, card):
    gates_rightly()
    restart()
    monkeypatch.setattr(layer, "launch", raising(RuntimeError("Failed to find C compiler.")))
    with slow_path_warnings() as caught:
        gates_rightly()
        gates_rightly()
    assert len(caught) == 1 and stored(card) == [".proven"]


@pytest.mark.parametrize("damage", [b"", b"\xff{", b"[]", b'{"format_version": 2}', None])
def test_a_damaged_verdict_is_proven_again(monkeypatch, card, damage):
    rows = planted_gate(monkeypatch)
    gates_rightly()
    (path,) = card.glob("proofs/*/*")
    whole = path.read_bytes()
    path.write_bytes(
        json.dumps(json.loads(whole) | {"configuration": "another"}).encode() if damage is None else damage
    )
    restart()
    gates_rightly()
    assert rows == [3, 5, 3, 5] and path.read_bytes() == whole


def test_a_cache_folder_that_cannot_be_written(card):
    card.write_text("a file")
    with pytest.warns(UserWarning, match="DISCO_CACHE") as caught:
        gates_rightly()
        gates_rightly(width=16)
    assert len(caught) == 1


def test_threads_share_one_proof_and_processes_each_others(monkeypatch, card):
    rows = []
    monkeypatch.setattr(layer, "gate", lambda gates, up, _: rows.append(len(gates)) or F.silu(gates) * up)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: gates_rightly(), range(8)))
    assert sorted(rows) == [3] + [5] * 8
    first, second = (verdicts.Verdicts(card / "shared") for _ in range(2))
    first.keep(proven := verdicts.Verdict("one", "torch.float32", ""))
    second.keep(failed := verdicts.Verdict("two", "torch.float32", "", "was wrong"))
    assert second.find(proven) == proven and first.find(failed._replace(failure="")) == failed


def test_a_proof_leaves_the_random_state_and_ignores_autocast(card):
    x, state = torch.ones(1, 1, 2, 16, device=DEVICE), torch.get_device_module(DEVICE)
    states = lambda: [torch.get_rng_state(), getattr(state, "get_rng_state", torch.get_rng_state)()]  # noqa: E731
    before = states()
    with torch.autocast(DEVICE.type, torch.bfloat16), torch.inference_mode():
        dk.ops.flash_attn_func(x, x, x, causal=True)
    assert stored(card) == [".proven"] and all(map(torch.equal, states(), before))


@pytest.mark.parametrize("recording", ["capture", "make_fx"] + ["jit"] * hasattr(torch.jit, "trace"))
@pytest.mark.filterwarnings("ignore:.*(trace|Trace)")
def test_nothing_is_proven_or_launched_unproven_in_a_recording(monkeypatch, card, recording):
    rows, x = planted_gate(monkeypatch), torch.ones(5, 8, device=DEVICE)
    run = lambda x: proofs.launchers("triton", "layer").gate(x, x, "SILU")  # noqa: E731
    if recording == "capture":
        with monkeypatch.context() as capturing:
            capturing.setattr(torch.Tensor, "is_cuda", True)
            capturing.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            assert_same(run(x), F.silu(x) * x)
    else:
        traced = make_fx(run)(x) if recording == "make_fx" else torch.jit.trace(run, x, check_trace=False)
        assert_same(traced(2 * x), F.silu(2 * x) * 2 * x)
    assert not rows and not stored(card)
    run(x)
    assert rows == [3, 5]


def test_a_failed_qkv_kernel_gives_way_to_the_next_backend(monkeypatch):
    pytest.importorskip("cuda.core")
    from disco_kernels.kernels.cuda import nvrtc

    target, kernels = choice.target_of("cuda", DEVICE, torch.float16), []
    monkeypatch.setattr(choice, "target_of", lambda *_: target._replace(available=frozenset({"cuda", "triton"})))
    monkeypatch.setattr(nvrtc, "launch", lambda *_: None)
    monkeypatch.setattr(qkv, "launch", lambda *a, **k: kernels.append(k["LOAD"]) or common.launch(*a, **k))
    x, *weights = (torch.randn(rows, 32, device=DEVICE).half() for rows in (1, 32, 16, 16))
    with slow_path_warnings() as caught:
        q, _, _ = dk.ops.qkv_steer(x[None], *weights, head_dim=16)
    assert kernels == ["pointer"] * 2 and len(caught) == 1 and "no CUDA QKV kernel" in caught[0]
    torch.testing.assert_close(q.flatten(), (x.float() @ weights[0].float().T).flatten().half())


@pytest.mark.gpu
def test_proofs_add_under_a_second_to_a_cold_start(monkeypatch, tmp_path):
    """A layer of LLaMA 3.1 8B's sizes. The first run compiles, which a start without proofs must do too."""
    sizes = {"hidden_size": 4096, "intermediate_size": 14_336, "vocab_size": 128_256, "head_dim": 128}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8, "num_hidden_layers": 1, "initializer_range": 0.02}
    with DEVICE:
        model = tiny_model(**sizes).bfloat16()
    seconds, try_it = [], proofs._try

    def timed(*arguments):
        began, verdict = time.perf_counter(), try_it(*arguments)
        seconds.append(time.perf_counter() - began)
        assert verdict is not None and not verdict.failure, verdict
        return verdict

    monkeypatch.setattr(proofs, "_try", timed)
    for start in "compiling", "cold":
        monkeypatch.setenv("DISCO_CACHE", str(tmp_path / start))
        restart()
        seconds.clear()
        fresh = copy.deepcopy(model)  # with no graph of its own yet
        with dk.steer(fresh, random_steering(fresh), q=1.0, v=1.0):
            dk.generate(fresh, tokens(1, 40), max_new_tokens=3)
    assert len(seconds) > 5 and sum(seconds) < 1
