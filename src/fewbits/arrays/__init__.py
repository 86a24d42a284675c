"""The arrays that people hold, as kernels need to see them.

`buffers` reads a NumPy, torch, CuPy or JAX array as an address and a `Spec`, without copying.
`devices`, `gpu_libraries` and `transfers` say where an array is, and move it. `quantized` is our
own kind of array, and `operands` describes any of them to a product.
"""
