import fuzz
import pytest


@pytest.mark.sweep(at_most=2)
@pytest.mark.filterwarnings("ignore:.*has no NaN")
def test_random_calls(tier):
    first = 100 * sum(tier.encode())
    for seed in range(first, first + 2 * len(fuzz.KINDS)):
        fuzz.case(fuzz.Guarded(at_end=seed % 4), seed)
