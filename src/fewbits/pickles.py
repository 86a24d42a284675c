"""The paths by which pickles name our functions and classes.

A pickle names a thing by its module. Ours are defined in private modules, which may move, so each
public one goes by the package that exports it. The paths that older pickles hold still load.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterable
from types import ModuleType

# The private paths in the pickles of the first release. Those of transformers models also name
# `Config` and `Quantizer` in fewbits.torch.extensions, which must therefore stay there.
_RELEASED = {
    "fewbits": {
        "checkpoints.load": "load",
        "checkpoints.save": "save",
        "ops.attention": "attention",
        "ops.blocked": "from_layout to_layout",
        "ops.cast": "cast round_to",
        "ops.control": "explain get_num_threads set_num_threads use",
        "ops.fill": "arange full ones zeros",
        "ops.fuse": "fuse",
        "ops.interop": "to_numpy to_torch",
        "ops.matmul": "linear matmul",
        "ops.optimizers": "adamw_step momentum_sgd_update sgd_step",
        "ops.pack": "pack",
        "ops.quantize": "dequantize quantize",
        "ops.reductions": "cumsum layer_norm log_softmax norm rms_norm softmax",
        "ops.ufuncs": "clip nan_to_num",
    },
    "fewbits.torch": {
        "converting": "quantize_",
        "functional": "scaled_dot_product_attention",
        "layers": "_revived",
    },
}


class _PublicPath(str):
    """A class's `__module__`, which reads as its package but is looked up as its own module.

    pickle writes the text, whereas `inspect` finds a class's source in `sys.modules[__module__]`.
    A function needs no such thing, since its code knows its file.
    """

    home: str

    def __hash__(self) -> int:
        return hash(self.home)

    def __eq__(self, other: object) -> bool:
        return other in (str(self), self.home)

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)


def publish(package: str, names: Iterable[str]) -> None:
    """Make these exports of a package pickle by that path, and still load by their old ones."""
    exported = vars(sys.modules[package])
    for thing in map(exported.__getitem__, names):
        if inspect.isclass(thing):
            path, line = _PublicPath(package), vars(thing).get("__firstlineno__")
            path.home = thing.__module__
            thing.__module__ = path
            if line:  # Python 3.13 finds the source by it, and forgets it along with the module
                thing.__firstlineno__ = line  # type: ignore[attr-defined]
        elif inspect.isfunction(thing):
            thing.__module__ = package
    for old, held in _RELEASED[package].items():
        module = sys.modules.setdefault(f"{package}.{old}", ModuleType(f"{package}.{old}"))
        vars(module).update({name: exported[name] for name in held.split()})
