import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import disco_kernels as dk
from disco_kernels.ops.backends import BackendUnavailable
from tests.ops.qkv_cases import assert_right, make_case, textbook
from tests.support import BACKENDS, DEVICE, DTYPES, TRITON, assert_same, needs_triton

every_backend = pytest.mark.parametrize("backend", BACKENDS)


@every_backend
@given(
    batch=st.integers(1, 3),
    tokens=st.sampled_from([1, 2, 5, 17, 43]),
    hidden=st.sampled_from([8, 50, 64, 131, 264]),
    kv_heads=st.integers(1, 2),
    group=st.integers(1, 3),
    head_dim=st.sampled_from([32, 64, 80, 96, 128, 256]),
    dtype=st.sampled_from(DTYPES),
    biases=st.sampled_from(["", "qkv", "v"]),
    offsets=st.sampled_from(["", "q", "qv", "qkv"]),
    slots=st.sampled_from([None, "token", "row", "column"]),
    rope=st.booleans(),
)
def test_matches_float64(backend, group, **shape):
    torch.manual_seed(0)
    case = make_case(heads=group * shape["kv_heads"], **shape)
    assert_right(dk.ops.qkv_steer(**case, backend=backend), case)


@every_backend
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("slots", [None, "token"])
def test_a_head_with_a_zero_offset_keeps_its_unsteered_bits(backend, dtype, slots):
    case = make_case(dtype=dtype, slots=slots)
    case["q_offset"][..., 1:, :] = 0
    steered = dk.ops.qkv_steer(**case, backend=backend)
    plain = dk.ops.qkv_steer(**case | {"q_offset": None, "v_offset": None, "slots": None}, backend=backend)
    assert torch.equal(steered[0][:, :, 1:], plain[0][:, :, 1:]) and torch.equal(steered[1], plain[1])
    assert not torch.equal(steered[0][:, :, 0], plain[0][:, :, 0])


@every_backend
@pytest.mark.parametrize("layout", ["transposed", "padded", "shifted", "packed"])
def test_any_strides(backend, layout):
    def rearranged(t):
        if layout == "transposed":
            return t.transpose(0, -1).contiguous().transpose(0, -1)
        shift = int(layout == "shifted")
        return torch.nn.functional.pad(t, (shift, 8 - shift))[..., shift : shift + t.shape[-1]]

    case = make_case(dtype=torch.float16, biases="" if layout == "packed" else "qkv", slots="token")
    if layout == "packed":
        names = ["q_weight", "k_weight", "v_weight"]
        moved = case | dict(zip(names, torch.cat([case[name] for name in names]).split([128, 64, 64]), strict=True))
    else:
        moved = {name: rearranged(value) if torch.is_tensor(value) else value for name, value in case.items()}
    assert_right(dk.ops.qkv_steer(**moved, backend=backend), case)


@every_backend
def test_unbatched_empty_and_mixed_dtypes(backend):
    case = make_case(batch=1, slots="token", dtype=torch.float16)
    case |= {"slots": case["slots"].long(), "q_offset": case["q_offset"].half(), "cos": case["cos"].float()}
    case["sin"] = case["sin"].float()
    flat = case | {
        "x": case["x"][0],
        "slots": case["slots"][0],
        "cos": case["cos"][0, :, :16],
        "sin": case["sin"][0, :, :16],
    }
    assert_right([t[None] for t in dk.ops.qkv_steer(**flat, backend=backend)], case)
    assert dk.ops.qkv_steer(**make_case(tokens=0), backend=backend)[0].shape == (2, 0, 4, 32)


@every_backend
def test_gradients_reach_inputs_weights_and_offsets(backend):
    case = make_case(biases="qkv", slots="token")
    case["v_weight"] = case["k_weight"]  # one tensor in two places
    leaves = [case[name].requires_grad_() for name in ("x", "q_weight", "k_weight", "v_bias", "q_offset", "v_offset")]
    upstream = [torch.randn_like(t) for t in textbook(case, torch.float32)]
    actual = torch.autograd.grad(dk.ops.qkv_steer(**case, backend=backend), leaves, upstream)
    assert_same(actual, torch.autograd.grad(textbook(case, torch.float32), leaves, upstream))


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_opcheck(backend):
    case = make_case(tokens=2, biases="qkv", slots="token")
    for name in ("x", "q_weight", "q_offset"):
        case[name].requires_grad_()
    projections = [case[f"{part}_{kind}"] for kind in ("weight", "bias") for part in "qkv"]
    epilogue = (
        32,
        case["cos"][..., :16],
        case["sin"][..., :16],
        case["q_offset"],
        None,
        case["v_offset"],
        case["slots"],
    )
    assert torch.library.opcheck(torch.ops.disco_kernels.qkv_steer, (backend, case["x"], *projections, *epilogue))
    projected = [torch.randn(2, 2, width, device=DEVICE, requires_grad=True) for width in (128, 64, 64)]
    assert torch.library.opcheck(torch.ops.disco_kernels.steer_and_rotate, (backend, *projected, *epilogue))


@pytest.mark.parametrize("backend", ["auto", TRITON])
def test_compiles_whole(backend):
    compiled = torch.compile(dk.ops.qkv_steer, fullgraph=True, backend="aot_eager")
    for tokens in (3, 4, 9):
        case = make_case(tokens=tokens, slots="token")
        assert_right(compiled(**case, backend=backend), case)


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        (lambda c: {"backend": "fast"}, ValueError, "unknown backend 'fast'"),
        (lambda c: {"head_dim": 33}, ValueError, "even"),
        (lambda c: {"head_dim": 48}, ValueError, "q_weight has the shape"),
        (lambda c: {"x": c["x"][..., :60]}, ValueError, "q_weight has the shape"),
        (lambda c: {"x": c["x"].half()}, TypeError, "q_weight is torch.float32, but x is torch.float16"),
        (lambda c: {"v_weight": c["q_weight"]}, ValueError, "v_weight has the shape"),
        (lambda c: {"k_bias": c["x"][0, 0, :5]}, ValueError, "k_bias has the shape"),
        (lambda c: {"v_offset": c["q_offset"]}, ValueError, "v_offset has the shape"),
        (lambda c: {"v_offset": c["v_offset"][:2]}, ValueError, "number of slots"),
        (lambda c: {"slots": None}, ValueError, "needs slots="),
        (lambda c: {"slots": c["slots"].float()}, TypeError, "int32 or int64"),
        (lambda c: {"slots": c["slots"][:, :3]}, ValueError, "slots has the shape"),
        (lambda c: {"slots": c["slots"] + 5}, ValueError, "only 3 entries"),
        (lambda c: {"sin": None}, ValueError, "together"),
        (lambda c: {"cos": c["cos"][:, :3]}, ValueError, "cos has the shape"),
        (lambda c: {"cos": c["cos"].to("meta")}, ValueError, "cos is on meta"),
        (lambda c: {"backend": "cuda"}, BackendUnavailable, "not on a CUDA GPU"),
    ],
)
def test_bad_input_names_its_cause(change, error, cause):
    case = make_case(slots="token", device="cpu")
    with pytest.raises(error, match=cause):
        dk.ops.qkv_steer(**case | change(case))


@needs_triton
def test_a_named_backend_refuses_a_dtype_that_auto_takes():
    case = make_case(dtype=torch.float64)
    with pytest.raises(BackendUnavailable, match="float64"):
        dk.ops.qkv_steer(**case, backend="triton")
    torch.testing.assert_close(list(dk.ops.qkv_steer(**case)), textbook(case, torch.float64))


@pytest.mark.gpu
@every_backend
@pytest.mark.parametrize("tokens", [1, 3, 16, 64, 200, 2049])
@pytest.mark.parametrize(("hidden", "heads", "head_dim"), [(4096, 32, 128), (3584, 16, 256)])
def test_real_shapes_in_a_cuda_graph(backend, tokens, hidden, heads, head_dim):
    case = make_case(1, tokens, hidden, heads, 8, head_dim, torch.bfloat16, slots="token")
    dk.ops.qkv_steer(**case, backend=backend)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = dk.ops.qkv_steer(**case, backend=backend)
    case["x"].normal_()
    case["v_offset"].normal_()
    graph.replay()
    assert_right(results, case)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "cublas"])
def test_outputs_past_two_billion_elements(backend):
    case = make_case(1, 2**31 // 4096 + 7, 64, 32, 1, 128, torch.bfloat16, rope=False)
    results = dk.ops.qkv_steer(**case, backend=backend)
    assert_right([t[:, -9:] for t in results], case | {"x": case["x"][:, -9:]})


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_backend
def test_runs_on_the_tensors_device_not_the_current_one(backend):
    case = make_case(device="cuda:1")
    assert_right(dk.ops.qkv_steer(**case, backend=backend), case)


@every_backend
def test_autocast_lowers_inputs_as_it_does_for_linear(backend):
    case = make_case(biases="qkv")
    lowered = {name: value.bfloat16() for name, value in case.items() if name == "x" or name[2:] in ("weight", "bias")}
    with torch.autocast(DEVICE.type, torch.bfloat16):
        results = dk.ops.qkv_steer(**case, backend=backend)
    assert_right(results, case | lowered)
