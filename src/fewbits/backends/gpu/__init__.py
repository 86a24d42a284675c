"""Triton kernels, for NVIDIA and AMD. Nothing here imports Triton until a kernel is to run."""
