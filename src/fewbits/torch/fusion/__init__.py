"""Fused steps: recording what a model's own code does, and replaying it as chains of kernels.

model.py, backend.py      `fuse_` and its report; the back end for `torch.compile`
steps.py                  whether to replay a call, record it, or leave it to torch
watch.py                  whether the model is still what it was
recorder.py, lengths.py   one call, followed through torch's functions
views.py, rules.py        which of those become our kernels
replay.py                 running a record
cache.py, cache_steps.py  keys and values that grow in place, and their part in a record
"""
