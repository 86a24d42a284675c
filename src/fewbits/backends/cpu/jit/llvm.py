"""The only module that touches llvmlite. Importing it loads LLVM."""

from __future__ import annotations

import ctypes
import sys
from functools import cache

import llvmlite
import llvmlite.binding as llvm

VERSION = f"llvmlite {llvmlite.__version__}, LLVM {'.'.join(map(str, llvm.llvm_version_info))}"

# Kernels arrive unrolled and vectorized, so these few passes do what -O2 would, and sooner.
PIPELINE = ("sroa", "loop_rotate", "instruction_combine", "simplify_cfg")

# Where Linux reports each of Arm's features: an entry of the auxiliary vector, and a bit of it.
_HWCAPS = {"dotprod": (16, 20), "i8mm": (26, 13), "bf16": (26, 14)}

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
if sys.platform == "win32":
    # Windows grows a stack a page at a time, so a larger frame must call this to touch each page in
    # turn. It is the only outside symbol that a routine may name.
    _probe = ctypes.CDLL("ntdll")["__chkstk"]
    llvm.add_symbol("__chkstk", ctypes.cast(_probe, ctypes.c_void_p).value)


def describe_host() -> tuple[str, str, frozenset[str]]:
    """This process's triple, microarchitecture and features."""
    try:
        features = frozenset(name for name, on in llvm.get_host_cpu_features().items() if on)
    except RuntimeError:  # detection is not available on every system
        features = frozenset()
    if (triple := llvm.get_process_triple()).startswith(("aarch64", "arm64")):
        # LLVM reads /proc/cpuinfo, which an emulator or a sandbox may leave to another machine.
        features |= {"neon"}
        if sys.platform == "linux":
            entry = ctypes.CDLL(None).getauxval
            features |= {name for name, (key, bit) in _HWCAPS.items() if entry(key) >> bit & 1}
        elif sys.platform == "darwin":  # every Arm processor of Apple's has it
            features |= {"dotprod"}
    return triple, llvm.get_host_cpu_name(), features


def why_no_jit() -> str | None:
    try:
        llvm.check_jit_execution()
    except OSError:
        return "this system forbids executable memory"
    return None


def _new_machine(triple: str) -> llvm.TargetMachine:
    """A code generator that gives the same code on any host as on the system that `triple` names.

    The engine loads only ELF on Windows. llvmlite's default code model, which is this one, would
    choose the format by the host.
    """
    target = llvm.Target.from_triple(f"{triple}-elf" if "windows" in triple else triple)
    return target.create_target_machine(opt=2, codemodel="large", jit=True)


_machine = cache(_new_machine)


def _optimized(text: str, triple: str) -> llvm.ModuleRef:
    machine = _machine(triple)
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    for name in PIPELINE:
        getattr(passes, f"add_{name}_pass")()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


def object_code(text: str, triple: str) -> bytes:
    return bytes(_machine(triple).emit_object(_optimized(text, triple)))


def assembly(text: str, triple: str) -> str:
    return str(_machine(triple).emit_assembly(_optimized(text, triple)))


class Mapping:
    """Object code in executable memory, where it stays until `close`.

    An engine frees all of its code or none, so each mapping has an engine of its own.
    """

    def __init__(self, code: bytes, symbol: str) -> None:
        machine = _new_machine(llvm.get_process_triple())  # the engine takes ownership of it
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        # Threads may still be inside the code as the interpreter exits, and drops its objects.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._engine))
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self.address = int(self._engine.get_function_address(symbol))

    def close(self) -> None:
        self._engine.close()
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(self._engine))
