"""Kernels that change an array's format or order: casts, quantization, transposes and layouts."""
