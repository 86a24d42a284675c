"""The public functions: each validates, describes its call, and lists its kernels in order."""
