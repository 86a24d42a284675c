"""The list of benchmarks, and the loop that runs a selection of them."""

import os
import re
from importlib.metadata import version

import torch

import fewbits as fb
from benchmarks import (
    amx,
    attention,
    avx2,
    beside_llama_cpp,
    calibration,
    contention,
    conversion,
    encoders,
    kernels,
    llama_cpp,
    models,
    rules,
    startup,
    sweep,
    training,
)
from fewbits.cli.machine import processor_name

_PACKAGES = ("numpy", "ml_dtypes", "llvmlite", "torch", "jax", "numkong", "torchao")
_PACKAGES += ("transformers", "onnxruntime")


def _machine():
    built = {"llama.cpp of llama-cpp-python": llama_cpp.VERSION}
    return {
        "processor": processor_name(),
        "threads": fb.get_num_threads(),
        "isa_cap": os.environ.get("FEWBITS_ISA", "").lower() or None,
        "versions": {package: version(package) for package in _PACKAGES} | built,
    }


def measure(pattern, rounds):
    """The records of the sections, and of the single rows of "kernels", whose names match."""
    torch.set_num_threads(fb.get_num_threads())
    machine = _machine()
    sections = {
        "beside llama.cpp": lambda: beside_llama_cpp.measure(rounds),
        "encoder": lambda: encoders.measure(rounds),
        "first steps": lambda: models.measure_first_steps(rounds),
        "kernels": lambda: kernels.measure(rounds),
        "held to AVX2": lambda: avx2.measure(rounds),
        "with AMX": lambda: amx.measure(rounds),
        "sweep": sweep.measure,
        "growth": sweep.measure_growth,
        "first call": lambda: startup.measure(rounds),
        "rules": rules.measure,
        "conversion": conversion.measure,
        "attention memory": attention.measure_memory,
        "model speed": lambda: models.measure_speed(rounds),
        "model quality": models.measure_quality,
        "calibrated quality": calibration.measure_quality,
        "calibration cost": calibration.measure_cost,
        "LoRA": lambda: training.measure_lora(rounds),
        "under load": lambda: contention.measure(rounds),
    }
    chosen = {name: run for name, run in sections.items() if re.search(pattern, name)}
    chosen = {"kernels": lambda: kernels.measure(rounds, pattern)} | chosen
    return [
        {"machine": machine, "section": section, **record}
        for section, run in chosen.items()
        for record in run()
    ]
