"""Fast, exact kernels for fp16, bf16, fp8, fp6 and fp4 arrays.

The names in `__all__` are the public API. Every submodule is private.
"""

from fewbits.checkpoints.load import Checkpoint, load
from fewbits.checkpoints.save import save
from fewbits.dispatch import Explanation
from fewbits.errors import NoKernelError, PerformanceWarning
from fewbits.formats import Format
from fewbits.ops.cast import cast, round_to
from fewbits.ops.control import explain, get_num_threads, set_num_threads, use
from fewbits.ops.fill import full, ones, zeros
from fewbits.ops.interop import to_numpy, to_torch
from fewbits.ops.matmul import linear, matmul
from fewbits.ops.pack import Packed, pack
from fewbits.ops.quantize import dequantize, quantize
from fewbits.quantized import Quantized
from fewbits.schemes import Scheme

__version__ = "0.1.0"
__all__ = [
    "Checkpoint",
    "Explanation",
    "Format",
    "NoKernelError",
    "Packed",
    "PerformanceWarning",
    "Quantized",
    "Scheme",
    "cast",
    "dequantize",
    "explain",
    "full",
    "get_num_threads",
    "linear",
    "load",
    "matmul",
    "ones",
    "pack",
    "quantize",
    "round_to",
    "save",
    "set_num_threads",
    "to_numpy",
    "to_torch",
    "use",
    "zeros",
]

# Pickles name a class by its module, so they get the one that will never move.
for _public in map(globals().get, __all__):
    if isinstance(_public, type):
        _public.__module__ = __name__
