"""The kernels, each of which turns a call into a plan. No back end imports another.

`cpu` writes LLVM IR, `gpu` writes Triton, and `shared` has the arithmetic that both write.
`reference` is plain NumPy, and shares none of it.
"""
