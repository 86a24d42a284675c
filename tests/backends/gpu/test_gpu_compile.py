"""The machine code for each target, at the sizes of real layers. Nothing here is run."""

import re
import subprocess

import pytest
import simulated
import support
import torch
import triton

import fewbits as fb
from fewbits.arrays.devices import DESCRIPTORS, FP4_MATRIX
from fewbits.arrays.gpu_libraries import site
from fewbits.backends.gpu.compiler import compiled
from fewbits.cli.samples import samples
from fewbits.ops import probes

# The matrix instruction for 16-bit operands, and for fp8.
MATRIX = {
    "sm_80": (r"mma\.sync\S*m16n8k16\S*\.b?f16", None),
    "sm_86": (r"mma\.sync\S*m16n8k16\S*\.b?f16", None),
    "sm_89": (r"mma\.sync\S*m16n8k16\S*\.b?f16", r"mma\.sync\S*e4m3"),
    "sm_90": (r"wgmma\.mma_async\S*\.b?f16", r"wgmma\.mma_async\S*e4m3"),
    "sm_100": (r"tcgen05\.mma\S*kind::f16", r"tcgen05\.mma\S*kind::f8f6f4"),
    "sm_120": (r"mma\.sync\S*m16n8k16\S*\.b?f16", r"mma\.sync\S*e4m3"),
    "gfx908": (r"v_mfma\w*f16", None),
    "gfx90a": (r"v_mfma\w*f16", None),
    "gfx942": (r"v_mfma\w*f16", r"v_mfma\w*fp8_fp8"),
    "gfx950": (r"v_mfma\w*f16", r"v_mfma\w*(f8f6f4|fp8_fp8)"),
    "gfx1100": (r"v_wmma\w*f16", None),
    "gfx1201": (r"v_wmma\w*f16", r"v_wmma\w*fp8_fp8"),
}
BLOCK_SCALED = {
    "sm_100": r"tcgen05\.mma\S*kind::mxf\w+\.block_scale",
    "sm_120": r"mma\.sync\S*kind::mxf\w+\.block_scale",
    "gfx950": r"v_mfma_scale_f32_\w+_f8f6f4",
}
E5M2_MX = fb.Scheme("e5m2", (1, 32), "e8m0")
THOROUGH = ("sm_75", "sm_90", "gfx942")
# A kernel takes about a second, so `make test` has one target of each family, and leaves the
# oldest of them to the oldest Triton.
UNLESS_OLDEST = [] if triton.__version__.startswith("3.6.") else [pytest.mark.slow]
CASES = [
    pytest.param("sm_75", False, marks=[pytest.mark.every_triton, *UNLESS_OLDEST]),
    pytest.param("sm_90", False),
    pytest.param("gfx942", False),
    *(pytest.param(t, True, marks=[pytest.mark.slow, pytest.mark.every_triton]) for t in THOROUGH),
    *(pytest.param(t, False, marks=pytest.mark.slow) for t in support.TARGETS if t not in THOROUGH),
]


def tensor(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="cuda:0")


def attend(x, and_backward):
    result = fb.attention(x.requires_grad_(and_backward), x, x, causal=True)
    if and_backward:
        with torch.no_grad():
            result.grad_fn.apply(x)


def calls(thorough):
    dense = tensor(4096, 2048)
    fp8, nvfp4 = fb.quantize(dense, "fp8"), fb.quantize(dense, "nvfp4")
    yield fb.cast, dense, "e4m3fn"
    yield (lambda: fb.ones(5, "bf16", like=dense),)
    yield fb.quantize, dense, "fp8-block"
    yield fb.pack, fp8
    yield fb.linear, dense[:1], nvfp4
    yield fb.linear, dense, nvfp4
    yield (lambda: fb.linear(fp8, fp8, dense[:, 0], activation="gelu"),)
    features = site("torch", "cuda:0").gpu.features
    if DESCRIPTORS in features:
        yield (lambda: fb.linear(fp8, fp8, tensor(4096), activation="gelu"),)
    if FP4_MATRIX in features:
        for name in ("mxfp8", "mxfp4"):
            yield fb.linear, *[fb.quantize(dense, name)] * 2
    yield fb.linear, tensor(64, 2048, dtype=torch.float32), fp8
    yield fb.softmax, dense
    yield fb.to_layout, dense, "FRACTAL_NZ"
    yield fb.from_layout, fb.Blocked(dense, "FRACTAL_NZ", dense.shape).T
    yield attend, tensor(2, 1024, 64), False
    yield (lambda: fb.attention(*[tensor(2, 1024, 64)] * 3, causal=True, window=(512, 0)),)
    yield attend, tensor(2, 1024, 16, dtype=torch.float32), False
    moments = [[tensor(n) for n in (1 << 20, 100, 5000)[: 3 if thorough else 1]] for _ in range(4)]
    yield (lambda: fb.adamw_step(*moments, step=1),)
    if thorough:
        yield attend, tensor(2, 1024, 64), True
        halves = [tensor(4096, dtype=torch.half) for _ in range(3)]
        yield fb.momentum_sgd_update, *halves[:2], 0.1, halves[2]
        yield fb.fuse(lambda x, y: fb.silu(x) * y + fb.sin(y)), dense, dense[0]
        yield (lambda: (fb.prod(dense, 0), fb.argmax(dense), fb.cumsum(dense, 1)),)
        yield (lambda: fb.round_to(tensor(99, dtype=torch.float64), "e5m2", rounding="stochastic"),)
        yield fb.quantize, dense, "nvfp4"
        yield fb.dequantize, fb.quantize(dense, "mxfp6")
        yield fb.linear, dense[:1], fb.quantize(dense, "q4_k")
        yield fb.linear, dense, fb.quantize(dense, "uint4")
        yield fb.linear, tensor(16, 2048, dtype=torch.half), fb.quantize(dense, "fp8-block")
        yield fb.linear, tensor(3, 64, dtype=torch.float64), tensor(64, 64)


def stack_bytes(kernel, target, folder):
    if target.startswith("gfx"):
        return int(re.search(r"private_segment_fixed_size: +(\d+)", kernel.asm["amdgcn"])[1])
    (path := folder / "kernel.cubin").write_bytes(kernel.kernel)
    usage = subprocess.run(
        [triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], capture_output=True, text=True
    )
    found = re.search(r"STACK:(\d+)", usage.stdout)
    assert found or target == "sm_70", usage.stderr  # which later tools no longer read
    return int(found[1]) if found else 0


def check_arguments(source, kernel):
    """The launcher's: these, and then no more than its null pointers."""
    if "ptx" in kernel.asm:
        sizes = [
            int(bits) // 8
            for bits in re.findall(
                r"^\t\.param \.[a-z](\d+) .*param_\d+,?$", kernel.asm["ptx"], re.M
            )
        ]
    else:
        listed = re.findall(
            r"\.size: +(\d+)\n +\.value_kind: +(?:by_value|global_buffer)", kernel.asm["amdgcn"]
        )
        sizes = list(map(int, listed))
    ours = [4 if parameter.type == "i32" else 8 for parameter in source.parameters]
    assert sizes in [ours + [8] * extra for extra in range(3)]
    assert getattr(kernel.metadata, "global_scratch_size", 0) == source.scratch
    assert not source.scratch or (
        len(sizes) > len(ours) and kernel.metadata.global_scratch_align <= 256
    )


def check_arithmetic(name, target, kernel):
    code = kernel.asm.get("ptx") or kernel.asm["amdgcn"]
    code = re.sub(r"ex2\.approx\S*", "", code) if "attention" in name else code
    assert not re.search(
        r"\.ftz|\.approx|div\.full|tf32|xf32|float_denorm_mode_(32|16_64) [012]", code
    )
    if name in ("gpu.half", "gpu.fp8", "gpu.attention_half", "gpu.vendor_attention"):
        # Tiles of under 64 rows get Ampere's instruction.
        small = {"sm_90": "gradient" in kernel.name, "sm_100": "attention" in name}.get(target)
        assert re.search(MATRIX["sm_80" if small else target][name == "gpu.fp8"], code)
    is_fp8 = name in ("gpu.fp8", "gpu.descriptors") and "f8E" in kernel.asm["ttir"]
    if name == "gpu.mx":
        assert re.search(BLOCK_SCALED[target], code)
    if name == "gpu.descriptors":
        assert "cp.async.bulk.tensor.2d" in code
        assert re.search(MATRIX[target][is_fp8], code)
    if is_fp8:  # a float32 sum outside the tensor core, in the loop
        loop = re.search(r"scf\.for.*scf\.yield", kernel.asm["ttgir"], re.S)[0]
        assert re.search(r"math\.fma|arith\.addf", loop)


@pytest.mark.parametrize(("target", "thorough"), CASES)
def test_every_admitted_kernel_compiles(target, thorough, tmp_path):
    programs = {}
    with simulated.machine_with(target, run=lambda *_: None) as machine:
        for function, *arguments in calls(thorough):
            name, machine.launches = fb.explain(function, *arguments).kernel, []
            function(*arguments)
            programs |= {
                source: name
                for source, _, _ in machine.launches
                if source.name != "evaluate" or name == "gpu.evaluate"
            }
    assert set(programs.values()) == support.admitted(target, samples()) - set(support.UNCOMPILED)
    check_programs(programs, target, tmp_path)


@pytest.mark.slow
@pytest.mark.every_triton
@pytest.mark.parametrize("target", ["sm_90", *BLOCK_SCALED])
def test_descriptors_and_block_scaled_units(target, tmp_path):
    programs = {}
    with simulated.machine_with(target, run=lambda *_: None) as machine:
        dense, ragged = tensor(4096, 2048), tensor(2, 300, 544)
        operands = [fb.quantize(x, name) for x in (dense, ragged) for name in ("mxfp8", "mxfp4")]
        operands += [fb.quantize(dense, name) for name in (E5M2_MX, "fp8", "fp8-block")]
        for x in (*operands, dense, ragged):
            name = fb.explain(fb.linear, x, x, scale=2.0).kernel
            if name in ("gpu.mx", "gpu.descriptors"):
                fb.linear(x, x, scale=2.0)
                programs[machine.launches[-1][0]] = name
    assert len(programs) == 5 * (target in BLOCK_SCALED) + 4 * target.startswith("sm_")
    check_programs(programs, target, tmp_path)


@pytest.mark.slow
@pytest.mark.every_triton
@pytest.mark.parametrize("target", [*THOROUGH, "sm_100"])
def test_the_probes_compile(target):
    """Or else a kernel would fail its trial for the sake of sizes that no real layer has."""
    kernels = support.admitted(target, samples())
    with simulated.machine_with(target, run=lambda *_: None) as machine:
        for kind in probes.PROBES:
            if kind.partition(",")[0] in kernels:
                probes.mismatch(kind, "torch", "cuda:0")
    sources = {source for source, _, _ in machine.launches}
    assert len(sources) >= len(kernels)
    for source in sources:
        check_arguments(source, kernel := compiled(source))
        assert kernel.metadata.shared <= source.gpu.shared_bytes, source.name


def check_programs(programs, target, tmp_path):
    for source, name in programs.items():
        kernel = compiled(source)
        assert kernel.metadata.shared <= source.gpu.shared_bytes, name
        assert kernel.metadata.num_warps * source.gpu.warp <= 1024
        assert stack_bytes(kernel, target, tmp_path) <= 128, f"{name}: {source.name} spills"
        check_arguments(source, kernel)
        check_arithmetic(name, target, kernel)


def test_new_sizes_and_numbers_compile_nothing():
    def sources(rows, outputs, seed):
        machine.launches = []
        weight = fb.quantize(tensor(outputs, 1024), "nvfp4", rounding="stochastic", seed=seed)
        fb.linear(tensor(rows, 1024), weight, scale=seed / 3, activation=lambda z: z * (seed / 7))
        return [source for source, _, _ in machine.launches]

    with simulated.machine_with("sm_90", run=lambda *_: None) as machine:
        assert sources(1000, 4096, 1) == sources(1777, 8192, 2)
