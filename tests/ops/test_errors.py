"""Bad input raises the conventional exception, names the operation, and writes nothing."""

import numpy as np
import pytest
import torch

import fewbits as fb

X = np.ones((4, 100), np.float32)
W = np.ones((64, 100), np.float32)
CODES = np.zeros((4, 100), np.uint8)
OUT = np.full((4, 100), 7, np.float32)
READ_ONLY = np.broadcast_to(OUT, OUT.shape)
ELSEWHERE = torch.ones(4, 100, device="meta")

CASES = {
    ValueError: {
        "cast: unknown dtype 'fp7'": lambda: fb.cast(X, "fp7"),
        "cast: unknown rounding": lambda: fb.cast(X, "bf16", rounding="even"),
        "cast: out is read-only": lambda: fb.cast(X, "float32", out=READ_ONLY),
        "cast: out has shape": lambda: fb.cast(W, "float32", out=OUT),
        "cast: out has strides": lambda: fb.cast(X, "f32", out=torch.ones(100).expand(4, 100)),
        "cast: its arrays are on different": lambda: fb.cast(X, "float32", out=ELSEWHERE),
        "full: shape is": lambda: fb.full((2, -1), 1, "bf16"),
        "full: value must be one number": lambda: fb.full(2, [1, 2], "bf16"),
        "zeros: float8_e8m0fnu has no zero": lambda: fb.zeros(2, "e8m0"),
        "quantize: unknown scheme": lambda: fb.quantize(X, "int9"),
        "quantize: scale has shape": lambda: fb.quantize(X, "fp8", scale=np.ones(3)),
        "quantize: every given scale": lambda: fb.quantize(X, "fp8", scale=0),
        "quantize: scale_rule": lambda: fb.quantize(X, "fp8", scale_rule="floor"),
        "quantize: unknown scale_rule": lambda: fb.quantize(X, "mxfp4", scale_rule="round"),
        "quantize: .* Pass only one": lambda: fb.quantize(X, "mxfp4", scale=1, scale_rule="even"),
        "quantize: scale holds 3.0": lambda: fb.quantize(X, "mxfp4", scale=3),
        "quantize: fp8 has no global": lambda: fb.quantize(X, "fp8", global_scale=1),
        "quantize: global_scale is": lambda: fb.quantize(X, "nvfp4", global_scale=0),
        "Quantized: .* takes data of": lambda: fb.Quantized(CODES, 1, "mxfp4", (4, 100)),
        "Scheme: element is": lambda: fb.Scheme("bf16", None),
        "Scheme: scale is": lambda: fb.Scheme("e2m1", None, "e2m1"),
        "cast: got a ragged": lambda: fb.cast([[1], [1, 2]], "bf16"),
        "cast: got the integer 1157": lambda: fb.cast([0.5, 2**60 + 2**52 + 1], "bf16"),
        "cast: got the integer 1180": lambda: fb.cast(2**70, "bf16"),
        "Quantized: scale has shape": lambda: fb.Quantized(CODES, np.ones((1, 100)), "fp8"),
        "Quantized: shape is": lambda: fb.Quantized(CODES, np.ones(4), "fp8", (4, 101)),
        "Scheme: block is": lambda: fb.Scheme("e4m3fn", (0, 1)),
        r"matmul: a is 4x100 and b is 64x100.*transpose_b": lambda: fb.matmul(X, W),
        "matmul: .* leading axes": lambda: fb.matmul(np.ones((2, 3, 3)), np.ones((4, 3, 3))),
        "matmul: .* needs an axis": lambda: fb.matmul(X, 2.0),
        r"linear: .* call matmul": lambda: fb.linear(X, W.T),
        "linear: bias has shape": lambda: fb.linear(X, W, np.ones(4)),
        "linear: scale has shape": lambda: fb.linear(X, W, scale=np.ones(64)),
        "linear: unknown activation": lambda: fb.linear(X, W, activation="tanh"),
        "linear: out has shape": lambda: fb.linear(X, W, out=OUT),
        "linear: its arrays are on different": lambda: fb.linear(ELSEWHERE, fb.pack(W)),
        "pack: weight has shape": lambda: fb.pack(X[0]),
        "explain: unknown device": lambda: fb.explain(fb.cast, X, "bf16", device="z80"),
        "explain: .* runs no kernel": lambda: fb.explain(fb.to_numpy, X),
        "use: unknown kernel": lambda: fb.use("fast"),
        "set_num_threads: n is 0": lambda: fb.set_num_threads(0),
    },
    TypeError: {
        "cast: got str": lambda: fb.cast("1", "bf16"),
        "cast: .* not a supported dtype": lambda: fb.cast(X.astype(complex), "bf16"),
        "cast: None is not a supported dtype": lambda: fb.cast(X, None),
        "cast: .* Use round_to": lambda: fb.cast(X, fb.Format(3, 3)),
        "cast: a masked array": lambda: fb.cast(np.ma.array(X), "bf16"),
        "cast: out is float32": lambda: fb.cast(X, "bf16", out=OUT),
        "cast: out is list": lambda: fb.cast(X, "bf16", out=[]),
        "cast: saturate is": lambda: fb.cast(X, "bf16", saturate="yes"),
        "cast: seed is": lambda: fb.cast(X, "bf16", seed=0.5),
        "cast: got a sparse": lambda: fb.cast(torch.eye(2).to_sparse(), "bf16"),
        "round_to: .* must be floats": lambda: fb.round_to(CODES, "bf16"),
        "ones: shape is": lambda: fb.ones(2.5, "bf16"),
        "Quantized: data is float32": lambda: fb.Quantized(X, np.ones(4), "fp8"),
        "Quantized: .* packed in uint8": lambda: fb.Quantized(fb.ones(2, "e2m1"), 1, "mxfp4"),
        "linear: scale is None": lambda: fb.linear(X, W, scale=None),
        "explain: got 'matmul'": lambda: fb.explain("matmul", X, X),
        "dequantize: got ndarray": lambda: fb.dequantize(X),
        "linear: .* must be a float": lambda: fb.linear(CODES, CODES),
    },
    fb.NoKernelError: {"the arrays are on meta": lambda: fb.cast(ELSEWHERE, "bf16")},
    MemoryError: {"allocate": lambda: fb.cast(torch.ones(1).expand(1 << 50), "bf16")},
}


@pytest.mark.parametrize(
    ("error", "message"), [(error, message) for error in CASES for message in CASES[error]]
)
def test_bad_input(error, message):
    with pytest.raises(error, match=message):
        CASES[error][message]()
    assert (OUT == 7).all()


def test_names_are_taken_in_any_letter_case():
    x = np.array([[1.3, -0.7]], np.float32)
    assert fb.quantize(x, "NVFP4").scheme == fb.quantize(x, "nvfp4").scheme
    assert fb.cast(x, "BF16", rounding="Up").tolist() == [[1.3046875, -0.69921875]]
    assert fb.cast(x, "BF16", rounding="Stochastic", seed=1).dtype == "bfloat16"
    drawn = {fb.cast(x, "BF16", rounding="Stochastic")[0, 0].item() for _ in range(64)}
    assert drawn == {1.296875, 1.3046875}
    assert fb.linear(x, -x, activation="ReLU") == 0
    assert fb.explain(fb.cast, x, "bf16", device="AVX2").kernel == "cpu.avx2"


@pytest.mark.parametrize(("name", "hint"), [("fp8", "e4m3fn"), ("MXFP4", "e2m1")])
def test_a_scheme_is_no_dtype(name, hint):
    with pytest.raises(ValueError, match=f"is not a dtype.*for quantize.*{hint}"):
        fb.cast(np.ones(2), name)


def test_numpy_makes_no_array_of_objects_from_a_weight():
    q = fb.quantize(np.ones((2, 2)), "fp8")
    for weight in (q, fb.pack(q)):
        with pytest.raises(TypeError, match="Call dequantize"):
            np.asarray(weight)
