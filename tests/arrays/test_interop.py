import pickle

import dask.array as da
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from oracles import FLOATS, assert_same, dequantized, every_code, wide

import fewbits as fb
from examples import cluster

IN_TORCH = [name for name in FLOATS if hasattr(torch, name) and name[-2:] not in ("32", "64")]


@pytest.mark.parametrize("name", IN_TORCH)
def test_views_share_memory_and_values(name):
    x = every_code(name).reshape(16, -1).T[1::2]
    tensor = fb.to_torch(x)
    back = fb.to_numpy(tensor)
    assert tensor.dtype == getattr(torch, name)
    assert (back.dtype, back.strides) == (x.dtype, x.strides)
    assert tensor.data_ptr() == x.ctypes.data == back.ctypes.data
    assert_same(tensor.double().numpy(), x)


def test_a_view_keeps_its_memory_alive():
    tensor = torch.full((1 << 24,), 3.0, dtype=torch.bfloat16)
    view = fb.to_numpy(tensor)
    with pytest.raises(RuntimeError, match="resiz"):
        tensor.untyped_storage().resize_(1 << 26)
    tensor.data = torch.zeros(1 << 24, dtype=torch.bfloat16)
    del tensor
    assert (view == 3).all()


@pytest.mark.sweep
@pytest.mark.parametrize("scheme", ["fp8", "mxfp6", "nvfp4"])
@pytest.mark.parametrize("wrap", [torch.from_numpy, jnp.asarray], ids=["torch", "jax"])
def test_results_are_the_same_kind_of_array(wrap, rng, scheme):
    values = rng.standard_normal((5, 40), np.float32)

    def everything(x):
        q = fb.quantize(x, scheme)
        return [
            *(q[::-2].data, q[wrap(np.array([3, 0]))].scale),
            *(fb.cast(x.T, "e4m3fn"), fb.round_to(x, "e2m1"), fb.full(3, 2, "e5m2", like=x)),
            *(q.data, q.scale, fb.dequantize(q), fb.dequantize(fb.pack(q), "bf16")),
            *(fb.linear(x, q, x[:, 0]), fb.linear(q, fb.pack(x)), fb.matmul(x[0], x[1])),
            fb.dequantize(pickle.loads(pickle.dumps(q))),
        ]

    x = wrap(values)
    for result, expected in zip(everything(x), everything(values), strict=True):
        assert type(result) is type(x)
        assert fb.to_numpy(result).dtype == expected.dtype
        assert_same(fb.to_numpy(result), expected)


def test_scales_are_bytes_where_the_library_lacks_their_dtype():
    scheme, x = fb.Scheme("e3m4", (1, 4), "e4m3"), torch.arange(8.0)
    q = fb.quantize(x, scheme)
    assert (q.data.dtype, q.scale.dtype) == (torch.uint8, torch.uint8)
    for twin in (fb.to_numpy(q), fb.to_torch(fb.to_numpy(q)), pickle.loads(pickle.dumps(q))):
        assert_same(fb.dequantize(twin), fb.dequantize(fb.quantize(x.numpy(), scheme)))


def test_torch_fp4_pairs_are_adopted():
    pairs = torch.tensor([[0x21]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    assert fb.dequantize(fb.Quantized(pairs, 2.0, "mxfp4")).tolist() == [[1, 2]]


def test_jax_arrays_are_read_in_place():
    x = jnp.ones(99, jnp.bfloat16)
    assert fb.to_numpy(x).ctypes.data == x.unsafe_buffer_pointer()


def test_a_numpy_weight_serves_torch_activations(rng):
    q = fb.quantize(rng.standard_normal((3, 8)), "fp8")
    y = fb.linear(torch.eye(8), fb.pack(q))
    assert y.numpy() == pytest.approx(wide(dequantized(q)).T, rel=1e-6)
    assert fb.to_torch(q).data.data_ptr() == q.data.ctypes.data


def test_writing_to_a_tensor_is_seen_by_autograd():
    x, w = torch.ones(3), torch.ones(3, requires_grad=True)
    loss = (x * w).sum()
    assert fb.cast(np.zeros(3), "float32", out=x) is x
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_gradient_is_never_dropped_in_silence():
    x = torch.ones(2, 2, requires_grad=True)
    for call in (lambda: fb.quantize(x, "fp8"), lambda: fb.pack(x)):
        with pytest.raises(ValueError, match=r"requires a gradient.*To train") as error:
            call()
        assert "detach" not in str(error.value)
        with torch.no_grad():
            assert call().shape == (2, 2)
    with pytest.raises(ValueError, match=r"mask requires a gradient.*To train"):
        fb.attention(x, x, x, mask=x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_forward_gradients_and_traces_are_refused():
    forward = torch.autograd.forward_ad
    with forward.dual_level(), pytest.raises(ValueError, match="requires a gradient"):
        fb.cast(forward.make_dual(torch.ones(2), torch.ones(2)), "bf16")
    with pytest.raises(TypeError, match="trace"):
        torch.jit.trace(lambda x: fb.cast(x, "bf16"), torch.ones(2))


def test_lazy_negation_is_resolved():
    x = torch.tensor([1 + 2j, 3 + 4j]).conj().imag
    assert fb.cast(x, "bf16").tolist() == [-2, -4]


def test_a_tensor_without_memory_is_refused():
    x = torch.ones(100)
    x.untyped_storage().resize_(8)
    with pytest.raises(ValueError, match="memory is freed"):
        fb.cast(x, "bf16")
    with pytest.raises(TypeError, match="tracer"):
        jax.jit(fb.pack)(jnp.ones((2, 2)))


def test_to_torch_raises_rather_than_copy():
    with pytest.raises(ValueError, match="reversed"):
        fb.to_torch(np.ones(4)[::-1])
    for call in (lambda: fb.to_torch(fb.ones(2, "e2m3")), lambda: fb.cast(torch.ones(2), "e2m3")):
        with pytest.raises(TypeError, match=r"round_to.*quantize"):
            call()


@pytest.mark.slow
def test_blocks_on_a_dask_cluster(rng):
    x = rng.standard_normal((700, 96)).astype("bfloat16")
    weight = fb.pack(fb.quantize(rng.standard_normal((40, 96)), "nvfp4"))
    with cluster.local_cluster():
        result = cluster.project(da.from_array(x, chunks=(300, -1)), weight).compute()
    assert (result == fb.linear(x, weight, activation="gelu", out_dtype="float32")).all()
