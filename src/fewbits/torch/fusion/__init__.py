"""Fused steps: recording what a model's own code does, and replaying it as chains of kernels.

model.py, backend.py      `fuse_` and its report; the back end for `torch.compile`
classes.py, active.py     how a model's calls, and our own kernels' calls, reach a recorder
steps.py                  whether to replay a call, record it, or leave it to torch
watch.py, snapshot.py     whether the model is still what it was
recorder.py, lengths.py   one step, followed through torch's functions
traced.py, calls.py       what is known of each tensor, and what is done about each function
views.py, rules.py        which of those functions become our kernels
replay.py, trees.py       running a record, and taking apart its arguments and results
cache.py, cache_steps.py  keys and values that grow in place, and their part in a record
"""
