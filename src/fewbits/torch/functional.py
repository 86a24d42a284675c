"""Replacements for functions of `torch.nn.functional`."""

from __future__ import annotations

import torch
from torch.nn.attention.bias import CausalBias, CausalVariant

from fewbits.ops.attention import Causal, attention
from fewbits.torch.products import autocast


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
    """`torch.nn.functional.scaled_dot_product_attention`, computed by `fewbits.attention`.

    As in torch, `is_causal` aligns top-left, autocast applies, and dropout follows
    `torch.manual_seed`, although it drops other weights. Heads are grouped whatever
    `enable_gqa` says.

    >>> q = k = torch.zeros(1, 2, 8)
    >>> v = torch.tensor([[[2.0], [4.0]]])
    >>> scaled_dot_product_attention(q, k, v, is_causal=True).tolist()
    [[[2.0], [3.0]]]
    """
    query, key, value = map(autocast, (query, key, value))
    causal: Causal = "top_left" if is_causal else False
    if isinstance(attn_mask, CausalBias):
        is_last = attn_mask.variant == CausalVariant.LOWER_RIGHT
        causal, attn_mask = "bottom_right" if is_last else "top_left", None
    if key.ndim > 2 and (query.ndim == 2 or query.shape[-3] == 1):
        query = query.expand(*query.shape[:-3], key.shape[-3], *query.shape[-2:])
    scale = None if scale is None else float(scale)
    result: torch.Tensor = attention(
        query, key, value, mask=attn_mask, causal=causal, scale=scale, dropout=dropout_p
    )
    return result
