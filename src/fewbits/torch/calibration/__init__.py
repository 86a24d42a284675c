"""Quantizing a model with an eye on what it computes.

`batches` gives the inputs, and `lockstep` runs the model on all of them at once, stopping before
each layer. `statistics` sums up what reaches that layer, and quantizes its weight to suit. `budget`
decides beforehand which layers get more bits. `calibrating` joins these.
"""
