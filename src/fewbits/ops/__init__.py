"""The public functions. Each checks its arguments, describes the call, and lists its kernels.

Kernels trust that description, so extents are checked here and nowhere else.
"""
