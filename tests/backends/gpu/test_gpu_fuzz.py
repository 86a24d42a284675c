import zlib

import fuzz
import pytest
from places import on


@pytest.mark.sweep
@on("sm_90", "cupy sm_75", "gfx942", "sm_61")
@pytest.mark.parametrize("first", range(0, 12, 6))
def test_random_calls(gpu, first):
    first += 2 * zlib.crc32(gpu.description.name.encode())
    for seed in range(first, first + 6):
        fuzz.case(gpu, seed)
