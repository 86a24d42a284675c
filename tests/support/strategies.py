"""Hypothesis strategies."""

import numpy as np
from hypothesis import strategies as st


@st.composite
def views(draw):
    """A stepped, reversed, permuted, broadcast and misaligned view of float32 data."""
    shape = draw(st.lists(st.sampled_from([0, 1, 2, 3, 9, 35, 70]), max_size=3))
    raw = np.zeros(4 * int(np.prod(shape)) + 3, np.uint8)
    offset = draw(st.integers(0, 3))
    x = raw[offset : offset + raw.size - 3].view(np.float32).reshape(shape)
    x[...] = np.random.default_rng(0).standard_normal(shape)
    steps = [draw(st.sampled_from([1, 1, 2, -1, -3])) for _ in shape]
    x = x[(*(slice(None, None, step) for step in steps), ...)]
    x = np.broadcast_to(x, (*draw(st.sampled_from([(), (), (3,)])), *x.shape))
    return x.transpose(draw(st.permutations(range(x.ndim))))
