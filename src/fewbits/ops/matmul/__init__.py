"""`matmul` and `linear`, their gradients, and `pack`."""
