"""Small checkpoints in each convention, assembled from its description without fewbits.

A builder returns (tensors, configuration or None, metadata, expected float32 weights).
"""

import json

import numpy as np
import torch
from harness import unlock_files
from safetensors.torch import save_file

FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
N, K = 160, 224  # ragged in blocks of 128


def write(folder, tensors, config=None, metadata=None, name="model.safetensors"):
    def tensor(x):
        x = np.array(x, order="C")
        return torch.from_numpy(x.view(f"i{x.itemsize}")).view(getattr(torch, x.dtype.name))

    unlock_files()
    save_file({key: tensor(x) for key, x in tensors.items()}, folder / name, metadata)
    if config is not None:
        (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return folder


def draw(seed):
    return np.random.default_rng(seed)


def fp8(shape=(N, K), dtype="float8_e4m3fn"):
    return (50 * draw(0).standard_normal(shape)).astype(dtype)


def scales(shape, dtype="float32"):
    return draw(1).uniform(0.1, 3, shape).astype(dtype)


def exponents(shape):
    return draw(2).integers(120, 130, shape).astype(np.uint8)


def fp4(shape=(N, K), high_first=False):
    codes = draw(3).integers(0, 16, shape).astype(np.uint8)
    even, odd = codes[..., ::2], codes[..., 1::2]
    return (even * 16 + odd if high_first else odd * 16 + even), FP4[codes]


def spread(grid, rows, columns):
    grid = np.ldexp(1, grid.astype(int) - 127) if grid.dtype == np.uint8 else grid
    return grid.astype(np.float32).repeat(rows, -2).repeat(columns, -1)[..., :N, :K]


def tiled(grid):
    height, width = -(-len(grid) // 128) * 128, -(-grid.shape[1] // 4) * 4
    flat, (r, c) = np.zeros(height * width, grid.dtype), np.indices(grid.shape)
    flat[(r // 128 * (width // 4) + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4] = grid
    return flat.reshape(height, width)


def _fp8(names, grid, block, config=None, metadata=None, dtype="float8_e4m3fn", extra=()):
    codes, shaped = fp8(dtype=dtype), grid.reshape(-(-N // block[0]), -(-K // block[1]))
    tensors = {f"m.{names[0]}": codes, f"m.{names[1]}": grid, **dict(extra)}
    return tensors, config, metadata, {"m.weight": codes.astype("f4") * spread(shaped, *block)}


def finegrained(suffix="weight_scale_inv", grid=None, block=(128, 128), **config):
    grid = scales((2, 2)) if grid is None else grid
    config = {"quant_method": "fp8", "weight_block_size": list(block), **config}
    return _fp8(("weight", suffix), grid, block, config, extra={"m.input_scale": scales(())})


def finegrained_fp4():
    (data, values), grid = fp4(), exponents((N, 7))
    tensors = {"m.weight": data.view(np.int8), "m.scale": grid.view("float8_e8m0fnu")}
    config = {"quant_method": "fp8", "weight_block_size": [128, 128], "expert_dtype": "fp4"}
    return tensors, config, None, {"m.weight": values * spread(grid, 1, 32)}


def ct_config(bits, strategy, **weights):
    weights = {"num_bits": bits, "type": "float", "strategy": strategy, **weights}
    groups = {"g": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups}


def ct_fp8(strategy, grid, block, **weights):
    return _fp8(("weight", "weight_scale"), grid, block, ct_config(8, strategy, **weights))


def ct_mxfp4():
    (data, values), grid = fp4(), exponents((N, 7))
    tensors = {"m.weight_packed": data, "m.weight_scale": grid}
    config = ct_config(4, "group", group_size=32)
    return tensors, config, None, {"m.weight": values * spread(grid, 1, 32)}


def ct_nvfp4():
    (data, values), grid, g = fp4(), scales((N, 14), "float8_e4m3fn"), np.float32([7.3])
    tensors = {"m.weight_packed": data, "m.weight_scale": grid, "m.weight_global_scale": g}
    tensors |= {"m.input_global_scale": g, "attention.k_scale": g}
    config = ct_config(4, "tensor_group", group_size=16)
    return tensors, config, None, {"m.weight": values * (spread(grid, 1, 16) / g)}


def ct_mixed():
    tensors, config, _, expected = ct_mxfp4()
    weights = ct_config(8, "channel")["config_groups"]["g"]["weights"]
    config["config_groups"]["h"] = {"targets": ["re:.*down$"], "weights": weights}
    tensors |= {"a.down.weight": fp8(), "a.down.weight_scale": scales((N, 1))}
    tensors["a.down.weight_zero_point"] = np.zeros((N, 1), "float8_e4m3fn")
    return tensors, config, None, {**expected, "a.down.weight": fp8().astype("f4") * scales((N, 1))}


def modelopt_fp8(algorithm, grid, block):
    config = {"quant_method": "modelopt", "quant_algo": algorithm}
    return _fp8(("weight", "weight_scale"), grid, block, config)


def modelopt_nvfp4():
    (data, values), grid, g = fp4(), scales((N, 14), "float8_e4m3fn"), np.float32(0.37)
    tensors = {"m.weight": data, "m.weight_scale": grid, "m.weight_scale_2": g}
    config = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    return tensors, config, None, {"m.weight": values * (spread(grid, 1, 16) * g)}


def gpt_oss(joint, config):
    (data, values), grid = fp4((2, N, K)), exponents((2, N, 7))
    name = "mlp.experts.down_proj"
    tensors = {f"{name}{joint}blocks": data.reshape(2, N, 7, 16), f"{name}{joint}scales": grid}
    return tensors, config, None, {name: values * spread(grid, 1, 32)}


def _marker(kind):
    return {"m.comfy_quant": np.frombuffer(json.dumps({"format": kind}).encode(), np.uint8)}


def comfy_fp8(suffix="weight_scale", **options):
    return _fp8(("weight", suffix), scales(()), (N, K), **options)


def comfy_nvfp4():
    tensors, _, _, expected = modelopt_nvfp4()
    tensors["m.weight"], tensors["m.weight_scale"] = (
        fp4(high_first=True)[0],
        tiled(tensors["m.weight_scale"]),
    )
    return {**tensors, **_marker("nvfp4")}, None, None, expected


def comfy_mxfp8():
    tensors, _, _, expected = ct_fp8("group", exponents((N, 7)), (1, 32))
    tensors["m.weight_scale"] = tiled(tensors["m.weight_scale"])
    return {**tensors, **_marker("mxfp8")}, None, None, expected


def torchao(grid, block):
    entry = json.dumps({"_type": "Float8Tensor", "_data": {"block_size": block}})
    names, config = ("_weight_qdata", "_weight_scale"), {"quant_method": "torchao"}
    return _fp8(names, grid, block, config, {"m.weight": entry})


_LAYERS = json.dumps({"layers": {"m": {"format": "float8_e4m3fn"}}})
_LEGACY = {"scaled_fp8": np.zeros(2, "float8_e4m3fn"), "m.scale_input": scales(())}
CASES = {
    "fine-grained FP8": {
        "float32": finegrained(),
        "bf16": finegrained(grid=scales((2, 2), "bfloat16")),
        "e8m0": finegrained("scale", exponents((2, 2)).view("float8_e8m0fnu")),
        "exponents": finegrained("qscale_weight", exponents((2, 2))),
        "32x32": finegrained(grid=scales((5, 7), "float16"), block=(32, 32)),
        "tensor": finegrained("weight_scale", scales(()), (N, K), weight_block_size=None),
        "mxfp8": finegrained(
            grid=exponents((N, 7)), block=(1, 32), quant_method="mxfp8", weight_block_size=None
        ),
        "fp4": finegrained_fp4(),
    },
    "compressed-tensors": {
        "tensor": ct_fp8("tensor", scales((1,), "bfloat16"), (N, K)),
        "channel": ct_fp8("channel", scales((N, 1), "bfloat16"), (1, K)),
        "block": ct_fp8("block", scales((2, 2)), (128, 128), block_structure=[128, 128]),
        "mxfp8": ct_fp8("group", exponents((N, 7)), (1, 32), group_size=32),
        "mxfp4": ct_mxfp4(),
        "nvfp4": ct_nvfp4(),
        "mixed": ct_mixed(),
    },
    "ModelOpt": {
        "tensor": modelopt_fp8("FP8", scales(()), (N, K)),
        "channel": modelopt_fp8("FP8_PER_CHANNEL_PER_TOKEN", scales((N,)), (1, K)),
        "block": modelopt_fp8("FP8_PB_WO", scales((2, 1, 2, 1)), (128, 128)),
        "nvfp4": modelopt_nvfp4(),
    },
    "gpt-oss": {"hub": gpt_oss("_", {"quant_method": "mxfp4"}), "original": gpt_oss(".", None)},
    "ComfyUI": {
        "marker": comfy_fp8(dtype="float8_e5m2", extra=_marker("float8_e5m2")),
        "header": comfy_fp8(metadata={"_quantization_metadata": _LAYERS}),
        "legacy": comfy_fp8("scale_weight", extra=_LEGACY),
        "nvfp4": comfy_nvfp4(),
        "mxfp8": comfy_mxfp8(),
    },
    "torchao": {
        "row": torchao(scales((N, 1)), [1, K]),
        "tensor": torchao(scales((1, 1)), [N, K]),
        "block": torchao(scales((2, 2)), [128, 128]),
    },
}
EVERY_CASE = [(convention, variant) for convention in CASES for variant in CASES[convention]]
