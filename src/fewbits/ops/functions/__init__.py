"""Elementwise functions, reductions and filled arrays, and `fuse`, which joins them in a kernel."""
