"""GPTQ, AWQ, compressed-tensors' integers and bitsandbytes, assembled from their descriptions.

A builder returns (tensors, configuration, the expected float32 values of "m.weight").
"""

import json

import numpy as np
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from fixtures import draw, scales

N, K = 96, 160


def in_words(codes, bits):
    """A stream of bits along the last axis."""
    stream = (codes[..., None] >> np.arange(bits) & 1).reshape(*codes.shape[:-1], -1, 32)
    return (stream.astype(np.int64) << np.arange(32)).sum(-1).astype(np.uint32).view(np.int32)


def gptq(bits=4, group=32, shuffled=False, zero=None, shortfall=1, **config):
    groups = np.arange(K) // (K if group == -1 else group)
    groups = draw(4).permutation(groups) if shuffled else groups
    codes, grid = draw(0).integers(0, 2**bits, (N, K)), scales((groups.max() + 1, N), "float16")
    zeros = draw(1).integers(shortfall, min(2**bits + shortfall, 256), grid.shape)
    zeros = zeros if zero is None else np.full_like(zeros, zero)
    tensors = {
        "m.qweight": in_words(codes, bits).T,
        "m.qzeros": in_words(zeros - shortfall, bits),
        "m.scales": grid,
        "m.g_idx": groups.astype(np.int32),
    }
    config = {"quant_method": "gptq", "bits": bits, "group_size": group, **config}
    config |= {"sym": zero is not None, "desc_act": shuffled}
    return tensors, config, (codes - zeros[groups].T).astype("f4") * grid[groups].T.astype("f4")


def awq(group=32):
    def interleaved(x):
        return in_words(x.reshape(len(x), -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]].reshape(x.shape), 4)

    groups = np.arange(K) // (K if group == -1 else group)
    codes, grid = draw(0).integers(0, 16, (K, N)), scales((groups.max() + 1, N), "float16")
    zeros = draw(1).integers(0, 16, grid.shape)
    tensors = {"m.qweight": interleaved(codes), "m.qzeros": interleaved(zeros), "m.scales": grid}
    config = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM"}
    return tensors, config, ((codes - zeros[groups]).astype("f4") * grid[groups].astype("f4")).T


def ct(bits=4, group=32, symmetric=True, packed=True, shuffled=False, dtype="bfloat16"):
    def stored(x, axis):
        x = x.astype(np.int8)
        return pack_to_int32(torch.from_numpy(x), bits, axis).numpy() if packed else x

    rows, length, half = N - 1, K if group else K - 3, 2 ** (bits - 1)
    groups = np.arange(length) // (group or length)
    groups = draw(4).permutation(groups) if shuffled else groups
    codes, grid = (
        draw(0).integers(-half, half, (rows, length)),
        scales((rows, groups.max() + 1), dtype),
    )
    zeros = draw(1).integers(-half, half, grid.shape) * (not symmetric)
    tensors = {
        "m.weight_packed" if packed else "m.weight": stored(codes, 1),
        "m.weight_scale": grid,
    }
    tensors |= {"m.weight_shape": np.array(codes.shape)} if packed else {}
    tensors |= {} if symmetric else {"m.weight_zero_point": stored(zeros, 0)}
    tensors |= {"m.weight_g_idx": groups.astype(np.int32)} if shuffled else {}
    weights = {"num_bits": bits, "type": "int", "symmetric": symmetric, "group_size": group}
    weights["strategy"] = "group" if group else "channel"
    config = {"config_groups": {"g": {"targets": ["Linear"], "weights": weights}}}
    config |= {
        "quant_method": "compressed-tensors",
        "format": f"{'pack' if packed else 'int'}-quantized",
    }
    return tensors, config, (codes - zeros[:, groups]).astype("f4") * grid[:, groups].astype("f4")


def bnb4(shape=(N, K), kind="nf4", nested=False, storage="uint8"):
    count, table = np.prod(shape), draw(5).uniform(-1, 1, 16).astype("f4")
    codes, absmax = draw(0).integers(0, 16, count + count % 2).astype("u1"), scales(-(-count // 64))
    state = {"quant_type": kind, "blocksize": 64, "dtype": "bfloat16", "shape": shape}
    tensors = {
        "m.weight": (codes[::2] * 16 + codes[1::2]).view(storage)[:, None],
        "m.weight.absmax": absmax,
    }
    if nested:
        small, outer = (
            draw(6).integers(0, 256, len(absmax)).astype("u1"),
            scales(-(-len(absmax) // 32)),
        )
        tensors |= {"m.weight.absmax": small, "m.weight.nested_absmax": outer}
        tensors["m.weight.nested_quant_map"] = inner = draw(7).uniform(-1, 1, 256).astype("f4")
        state |= {"nested_blocksize": 32, "nested_offset": 0.37}
        absmax = inner[small] * outer.repeat(32)[: len(small)] + np.float32(0.37)
    tensors["m.weight.quant_map"] = table
    tensors[f"m.weight.quant_state.bitsandbytes__{kind}"] = np.frombuffer(
        json.dumps(state).encode(), "u1"
    )
    values = table[codes[:count]] * absmax.repeat(64)[:count]
    return tensors, {"quant_method": "bitsandbytes"}, values.reshape(shape)


def bnb8():
    codes, absmax = draw(0).integers(-127, 128, (N, K)).astype("i1"), scales(N)
    tensors = {"m.weight": codes, "m.SCB": absmax, "m.weight_format": np.uint8(0)}
    values = codes * absmax[:, None] * np.float32(1 / 127)
    return tensors, {"quant_method": "bitsandbytes"}, values


CASES = {
    **{f"gptq {bits}": gptq(bits) for bits in (2, 3, 4, 8)},
    **{f"gptq {bits}, in activation order": gptq(bits, 64, True) for bits in (2, 3, 4, 8)},
    **{f"gptq {bits}, symmetric": gptq(bits, 128, zero=2 ** (bits - 1)) for bits in (2, 3, 4, 8)},
    "gptq by rows": gptq(group=-1),
    "gptq v2": gptq(shortfall=0, checkpoint_format="gptq_v2"),
    "gptq v2 that says v1": gptq(zero=8, shortfall=0),
    "gptq v1 that says v2": gptq(zero=8, checkpoint_format="gptq_v2"),
    "awq": awq(),
    "awq by rows": awq(-1),
    **{f"ct {bits}": ct(bits) for bits in (2, 3, 4, 5, 8)},
    **{f"ct {bits}, asymmetric": ct(bits, symmetric=False, dtype="float16") for bits in (3, 4, 8)},
    "ct by rows": ct(group=None, dtype="float32"),
    "ct in activation order": ct(shuffled=True),
    "ct int8": ct(8, None, packed=False),
    "ct int8, asymmetric": ct(8, symmetric=False, packed=False),
    "ct int4 in bytes": ct(4, packed=False),
    "bnb": bnb4((N, 128)),
    "bnb across rows": bnb4(kind="fp4"),
    "bnb of odd rows": bnb4((5, 27)),
    "bnb twice": bnb4(nested=True),
    "bnb as bf16": bnb4(storage="bfloat16"),
    "bnb int8": bnb8(),
}
