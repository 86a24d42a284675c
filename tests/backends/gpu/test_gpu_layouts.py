"""Layouts, against index maps that are written out."""

import numpy as np
import pytest
from layout_cases import MAPS, random_chain, stored
from places import assert_same, on

import fewbits as fb


@pytest.mark.quick("sm_90-NC1HWC0_C04", "sm_90-VNNI", "cupy sm_75-FRACTAL_NZ")
@on("sm_90", "cupy sm_75")
@pytest.mark.parametrize("name", ["NC1HWC0_C04", "FRACTAL_NZ", "VNNI", "SCALE_128x4"])
def test_to_a_layout_and_back(gpu, name, rng):
    x = rng.standard_normal(MAPS[name][1], np.float32)
    b = fb.to_layout(gpu.put(x), name, dtype="fp16")
    assert_same(gpu.get(b.storage), stored(x.astype("float16"), name))
    assert_same(gpu.get(fb.from_layout(b)), x.astype("float16"))
    assert fb.explain(fb.from_layout, b.T).kernel == "gpu.gather"
    assert not gpu.machine or gpu.machine.waits <= 3


@pytest.mark.every_triton
@on("sm_90")
@pytest.mark.parametrize("kernel", ["gpu", "cpu"])
def test_random_chains_of_views_and_layouts(gpu, kernel, rng):
    with gpu.using(kernel):
        for _ in range(3):
            random_chain(rng, gpu.put, gpu.get, steps=6)
