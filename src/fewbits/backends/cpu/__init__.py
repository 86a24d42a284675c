"""CPU kernels: Python functions that write vector code, which `jit` compiles and runs.

There is a folder for each kind of operation, and `step` for the optimizers. The other modules are
what they share: `tiers` lists the instruction sets, and `primitives` has what differs by set.
"""
