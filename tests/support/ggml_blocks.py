"""ggml's interleaved blocks, taken apart into the planar arrays of a `Quantized`."""

import gguf
import numpy as np
from oracles import packed_codes

import fewbits as fb

# The fields of each type's block, with their sizes in bytes.
_FIELDS = {
    "q8_0": "d2 q32",
    "q4_0": "d2 q16",
    "q4_1": "d2 m2 q16",
    "q5_0": "d2 h4 q16",
    "q5_1": "d2 m2 h4 q16",
    "q2_k": "s16 q64 d2 m2",
    "q3_k": "h32 q64 s12 d2",
    "q4_k": "d2 m2 s12 q128",
    "q5_k": "d2 m2 s12 h32 q128",
    "q6_k": "q128 h64 s16 d2",
    "iq4_nl": "d2 q16",
    "iq4_xs": "d2 h2 s4 q128",
}
NAMES = list(_FIELDS)


def kind(name):
    return gguf.GGMLQuantizationType[name.upper()]


def _cut(stored, bits, run):
    """In each run of bytes, the lowest field of every byte comes first, and then the next."""
    runs = stored.reshape(len(stored), -1, 1, run).astype(int)
    return (runs >> np.arange(0, 8, bits)[:, None] & 2**bits - 1).reshape(len(stored), -1)


def _planes(name, q, d, s=None, h=None, m=None):
    """The codes, and the grids by name."""
    match name:
        case "q8_0":
            return q, {"scale": d}
        case "q4_0" | "iq4_nl":
            return _cut(q, 4, 16) - 8 * (name == "q4_0"), {"scale": d}
        case "q4_1":
            return _cut(q, 4, 16), {"scale": d, "offset": m}
        case "q5_0":
            return _cut(q, 4, 16) + 16 * _cut(h, 1, 1) - 16, {"scale": d}
        case "q5_1":
            return _cut(q, 4, 16) + 16 * _cut(h, 1, 1), {"scale": d, "offset": m}
        case "q3_k":
            scale = _cut(s[:, :8], 4, 8) + 16 * _cut(s[:, 8:], 2, 4) - 32
            return _cut(q, 2, 32) + 4 * _cut(h, 1, 32) - 4, {"scale": scale, "super_scale": d}
        case "q6_k":
            codes = _cut(q, 4, 64) + 16 * _cut(h, 2, 32) - 32
            return codes, {"scale": s.view(np.int8), "super_scale": d}
        case "iq4_xs":
            return _cut(q, 4, 16), {
                "scale": _cut(s, 4, 1) + 16 * _cut(h, 2, 1) - 32,
                "super_scale": d,
            }
    if name == "q2_k":
        codes, (scale, offset) = _cut(q, 2, 32), (s & 15, s >> 4)
    else:
        codes = _cut(q, 4, 32) + (16 * _cut(h, 1, 32) if name == "q5_k" else 0)
        scale, offset = gguf.quants.Q4_K.get_scale_min(s)
    return codes, {"scale": scale, "offset": offset, "super_scale": d, "super_offset": -m}


def as_quantized(name, rows):
    """From rows of a type's bytes."""
    blocks, fields, start = rows.reshape(-1, gguf.GGML_QUANT_SIZES[kind(name)][1]), {}, 0
    for field in _FIELDS[name].split():
        own = blocks[:, start : (start := start + int(field[1:]))].copy()
        fields[field[0]] = own.view(np.float16) if field[0] in "dm" else own
    codes, grids = _planes(name, **fields)
    grids = {role: grid.reshape(len(rows), -1) for role, grid in grids.items()}
    data = packed_codes(codes.reshape(len(rows), -1), fb.Scheme.named(name).element.bits)
    return fb.Quantized(data, grids.pop("scale"), name, **grids)


def written(path, tensors, metadata=(), **options):
    """A file by the gguf package. A tensor is an array, or a type's name and rows of its bytes."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    for key, value in dict(metadata).items():
        writer.add_array(key, value)
    for name, x in tensors.items():
        is_plain = isinstance(x, np.ndarray)
        writer.add_tensor(name, x if is_plain else x[1], raw_dtype=None if is_plain else kind(x[0]))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
