"""Optimizer steps: `steps` has the public functions, and `batches` runs many parameters at once."""
