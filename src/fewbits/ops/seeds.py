"""Where a call's random bits come from: its seed, torch's generator, or the operating system."""

from __future__ import annotations

import os

from fewbits.arrays.buffers import Spec
from fewbits.arrays.libraries import imported
from fewbits.formats import rounding
from fewbits.plan import dispatch


def noise_key(
    operation: str, seed: int | None, is_random: bool, source: Spec, out: Spec | None = None
) -> int:
    """The key of a call's random bits. With no seed, one is drawn only if the call uses it.

    For torch tensors it comes from torch's default generator. `torch.manual_seed` then repeats it,
    and so does `torch.utils.checkpoint`, whose recomputation must see the same bits.
    """
    if seed is not None:
        return rounding.key_of_seed(operation, seed)
    if not is_random or dispatch.is_asking():
        return 0
    if source.on_gpu and source.site.is_capturing():
        raise ValueError(
            f"{operation}: a CUDA graph would replay the same random bits every time. Call it "
            "outside the graph, or pass a seed if that is what you want."
        )
    if source.library != "torch" and not (out and out.library == "torch"):
        return int.from_bytes(os.urandom(8))
    torch = imported("torch")
    # On the CPU, whatever the default device, since reading a number from a GPU waits for it.
    drawn = torch.empty((), dtype=torch.int64, device="cpu").random_()
    return rounding.key_of_seed(operation, drawn.item())
