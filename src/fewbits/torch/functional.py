"""Replacements for functions of `torch.nn.functional`."""

from __future__ import annotations

import torch

from fewbits.ops.attention import attention


def scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """torch's function, on `fewbits.attention`.

    As in torch, `is_causal` aligns top-left, autocast applies, and dropout follows
    `torch.manual_seed`, although it drops other weights. Heads are grouped whatever
    `enable_gqa` says.
    """
    if torch.is_autocast_enabled(place := query.device.type):
        dtype = torch.get_autocast_dtype(place)
        query, key, value = (
            x.to(dtype) if x.itemsize in (2, 4) else x for x in (query, key, value)
        )
    is_frozen = query.is_cuda and dropout_p and torch.cuda.is_current_stream_capturing()
    seed = int(torch.randint(2**62, (), device="cpu")) if dropout_p and not is_frozen else None
    result: torch.Tensor = attention(
        query,
        key,
        value,
        mask=attn_mask,
        causal="top_left" if is_causal else False,
        scale=scale,
        dropout=dropout_p,
        seed=seed,
    )
    return result
