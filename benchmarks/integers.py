"""Integer and codebook weights, beside ggml and the integer operators of torch and ONNX Runtime."""

import os
from functools import cache, partial

import gguf
import numpy as np
import onnx
import onnxruntime
import torch

import fewbits as fb
from benchmarks import ggml, limits
from benchmarks.cases import Case, normal, relative_error

_K, _DISTINCT = 4096, 4096  # a taller weight repeats these rows, which saves ggml minutes
_IS_HELD = os.environ.get("FEWBITS_ISA", "").lower() == "avx2"


@cache
def _ggml_blocks(scheme):
    return ggml.quantize(normal(_DISTINCT, _K), scheme)


def _weight(n, scheme):
    return fb.quantize(normal(_DISTINCT, _K), scheme)[np.arange(n) % _DISTINCT]


def _ggml(x, n, scheme):
    blocks = _ggml_blocks(scheme)
    ways = ggml.products(x, np.tile(blocks, (n // _DISTINCT, 1)), scheme)
    values = gguf.dequantize(blocks[:512], gguf.GGMLQuantizationType[scheme.upper()])
    assert all(relative_error(way.result(), x, values) < 0.02 for way in ways.values())
    return ways


def _torch(x, n, bits):
    """Its operators for int8 weights with a scale for each row, or int4 in groups of 32."""
    rows, narrow, aten = torch.from_numpy(x), torch.from_numpy(x).bfloat16(), torch.ops.aten
    if bits == 4:
        codes = torch.randint(16, (n, _K), dtype=torch.int32)
        packed = aten._convert_weight_to_int4pack_for_cpu(codes, 1)
        scales = torch.rand(_K // 32, n, 2).bfloat16()
        return {
            "torch int4pack": lambda: aten._weight_int4pack_mm_for_cpu(narrow, packed, 32, scales)
        }
    codes, scales = torch.randint(-127, 128, (n, _K), dtype=torch.int8), torch.rand(n).bfloat16()
    whole = (rows * 20).to(torch.int8)
    prepacked = torch.ops.quantized.linear_prepack(
        torch._make_per_tensor_quantized_tensor(codes, 0.1, 0)
    )
    return {
        "torch int8pack": lambda: aten._weight_int8pack_mm(narrow, codes, scales),
        "torch _int_mm, given int8 input": lambda: torch._int_mm(whole, codes.T),
        "torch dynamic int8": lambda: torch.ops.quantized.linear_dynamic(rows, prepacked, True),
    }


def _onnx_runtime(x, n, bits):
    """`MatMulNBits` in blocks of 32, allowed to round its input to int8."""
    rng, helper = np.random.default_rng(0), onnx.helper
    codes = rng.integers(0, 256, (n, _K // 32, 4 * bits), np.uint8)
    constants = {"w": codes, "s": rng.random(n * _K // 32, np.float32)}
    options = {"K": _K, "N": n, "bits": bits, "block_size": 32, "accuracy_level": 4}
    node = helper.make_node(
        "MatMulNBits", ["x", "w", "s"], ["y"], domain="com.microsoft", **options
    )
    ends = ([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)] for name in "xy")
    weights = [onnx.numpy_helper.from_array(array, name) for name, array in constants.items()]
    imports = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "product", *ends, weights)
    model = helper.make_model(graph, opset_imports=imports, ir_version=10)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = fb.get_num_threads()
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    return {"ONNX Runtime MatMulNBits": lambda: session.run(None, {"x": x})}


def _case(x, q, activations, groups):
    ours = partial(fb.linear, x, packed := fb.pack(q, activations=activations))
    case = Case(ours, relative_error(ours(), x, fb.dequantize(q[:512])), groups)
    if len(x) == 1:
        case.amount, case.limits = packed.nbytes, limits.bandwidth(copy=False)
    else:
        case.amount, case.limits, case.unit = (
            2 * len(x) * q.shape[0] * _K,
            limits.integer(),
            "GOP/s",
        )
    return case


def beside_ggml(m, n, scheme, target):
    x = normal(m, _K, seed=1)
    groups = [(target, _ggml(x, n, scheme))]
    if bits := {"q8_0": 8, "q4_0": 4}.get(scheme):
        # ONNX Runtime cannot be held to AVX2.
        groups += [(None, peer(x, n, bits)) for peer in (_torch, _onnx_runtime)[: 2 - _IS_HELD]]
    return _case(x, _weight(n, scheme), "int8", groups)


def beside_our_floats(m, n, scheme, activations, floats, target):
    x = fb.cast(normal(m, _K, seed=1), "bf16")
    other = fb.cast(normal(n, _K), floats) if floats == "bf16" else _weight(n, floats)
    peer = {f"fewbits, {floats} weights": partial(fb.linear, x, fb.pack(other))}
    return _case(x, _weight(n, scheme), activations, [(target, peer)])


def quantize(scheme):
    x = normal(_DISTINCT * (1 if scheme.endswith("k") else 4), _K)
    ours = partial(fb.quantize, x, scheme)
    error = np.linalg.norm(fb.dequantize((q := ours())[:64]) - x[:64]) / np.linalg.norm(x[:64])
    peer = {"ggml": partial(ggml.quantize, x, scheme)}
    return Case(ours, error, [(2, peer)], x.nbytes + q.nbytes, limits.bandwidth(copy=True))


_SCHEMES, _OTHERS = ("q8_0", "q4_0", "q4_k", "mxfp4", "nvfp4"), ("q5_k", "q6_k", "iq4_nl")
CASES = {
    **{
        f"int8 dots, {m} x {n}x4096 in {scheme}": partial(
            beside_ggml, m, n, scheme, target if scheme in _SCHEMES else None
        )
        for m, n, target in ((1, 65536, 1.05), (512, 4096, 1.4 if _IS_HELD else 2))
        for scheme in (*_SCHEMES, *_OTHERS)
    },
    "int8 dots, 512 x 4096x4096 in int8": partial(
        beside_our_floats, 512, 4096, "int8", "int8", "bf16", 1.8
    ),
    **{
        f"exact input, 1 x 65536x4096 in {scheme}": partial(
            beside_our_floats, 1, 65536, scheme, None, floats, 1
        )
        for scheme, floats in (("int8", "fp8"), ("q4_0", "mxfp4"))
    },
    **{f"quantize float32 to {x}": partial(quantize, x) for x in ("q8_0", "q4_0", "q4_k")},
}
