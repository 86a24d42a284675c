"""Attention from its definition, in torch's float64, and the cases that every kernel must pass."""

from dataclasses import dataclass, field

import torch

import fewbits as fb


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def exact(q, k, v, mask=None, causal=False, scale=None, window=None, softcap=None, kept=1):
    q, k, v = (x.double() for x in (q, k, v))
    if k.ndim > 2:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    queries, keys = scores.shape[-2:]
    ahead = (
        torch.arange(keys)
        - torch.arange(queries)[:, None]
        - (causal != "top_left") * (keys - queries)
    )
    left, right = (10**9 if n is None else n for n in window or (None, None))
    seen = (ahead >= -left) & (ahead <= (0 if causal else right))
    if mask is not None:
        seen, scores = (seen & mask, scores) if mask.dtype == torch.bool else (seen, scores + mask)
    blind = ~seen.any(-1, keepdim=True)
    return (scores.masked_fill(~seen & ~blind, -torch.inf).softmax(-1) * ~blind * kept) @ v


@dataclass
class Case:
    q: tuple
    k: tuple
    width: int | None = None
    options: dict = field(default_factory=dict)
    dtype: torch.dtype = torch.float32

    def tensors(self):
        shapes = self.q, self.k, (*self.k[:-1], self.width or self.k[-1])
        return [normal(*shape, seed=i).to(self.dtype) for i, shape in enumerate(shapes)]

    def run(self, put, get, tensors, **more):
        """The result without a gradient, and with one, and then the gradients."""
        options = {k: put(x) if torch.is_tensor(x) else x for k, x in (self.options | more).items()}
        inputs = [put(x).detach() for x in tensors]
        alone = fb.attention(*inputs, **options)
        result = fb.attention(*(x.requires_grad_() for x in inputs), **options)
        upstream = put(normal(*result.shape, seed=9).to(self.dtype))
        return [get(x.detach()) for x in (alone, result, *self.gradients(result, inputs, upstream))]

    @staticmethod
    def gradients(result, inputs, upstream):
        return torch.autograd.grad(result, inputs, upstream)

    def check(self, put, get):
        options, tensors = dict(self.options), self.tensors()
        if "dropout" in options:  # the reference shows which weights the seed keeps
            chance = {name: options.pop(name) for name in ("dropout", "seed")}
            with fb.use("reference"):
                options["kept"] = self.k[-2] * fb.attention(
                    0 * tensors[0].double(), tensors[1], torch.eye(self.k[-2]), **chance
                )
        inputs = [x.double().requires_grad_() for x in tensors]
        result = exact(*inputs, **options)
        upstream = normal(*result.shape, seed=9).to(self.dtype).double()
        wanted = [result, result, *torch.autograd.grad(result, inputs, upstream)]
        for got, each in zip(self.run(put, get, tensors), wanted, strict=True):
            assert (got.dtype, got.shape) == (self.dtype, each.shape)
            tolerance = max(2 * torch.finfo(self.dtype).eps, 4e-6) * each.abs().max().item()
            torch.testing.assert_close(got.double(), each.detach(), rtol=0, atol=tolerance)

    def check_hiding(self, put, get):
        clean, mask = self.tensors(), torch.ones(self.q[-2], self.k[-2], dtype=torch.bool)
        mask[:, 3], mask[0] = False, False
        q, k, v = spoiled = [x.clone() for x in clean]
        q[..., 0, :], k[..., 3, 0], v[..., 3, 1], v[..., 3, 2] = *[torch.nan] * 3, torch.inf
        for pair in zip(*(self.run(put, get, x, mask=mask) for x in (spoiled, clean)), strict=True):
            torch.testing.assert_close(*pair)
        v[..., -1, 4] = torch.nan  # which only the last query sees
        result = self.run(put, get, spoiled, mask=mask, causal="bottom_right")[0]
        assert result[..., -1, 4].isnan().all()
        assert result.isnan().sum() == result[..., -1, 4].numel()


_PADDING = (torch.arange(140) < torch.tensor([[140], [50]]))[:, None, None]
CASES = {
    "plain": Case((2, 70, 16), (2, 81, 16)),
    "one head, no axis": Case((33, 5), (20, 5), 70),
    "causal bf16": Case((1, 2, 130, 32), (1, 2, 130, 32), None, {"causal": True}, torch.bfloat16),
    "grouped, top-left": Case(
        (4, 37, 24), (2, 75, 24), 8, {"causal": "top_left", "scale": -0.2}, torch.half
    ),
    "more queries, bottom-right": Case((1, 100, 8), (1, 30, 8), None, {"causal": "bottom_right"}),
    "window": Case((1, 90, 8), (1, 200, 8), None, {"window": (20, 3), "softcap": 1.5}),
    "open window": Case((1, 70, 8), (1, 70, 8), None, {"window": (5, None)}, torch.bfloat16),
    "padding, shared keys": Case(
        (2, 2, 20, 8), (1, 1, 140, 8), None, {"mask": _PADDING}, torch.half
    ),
    "added mask": Case((2, 21, 8), (2, 66, 8), None, {"mask": normal(2, 21, 66).half()}),
    "dropout": Case((2, 2, 21, 8), (2, 1, 66, 8), None, {"dropout": 0.3, "seed": 4}),
    "decoding": Case((2, 6, 1, 72), (2, 2, 140, 72), 130, {"mask": _PADDING}, torch.bfloat16),
    "decoding, split": Case(
        (2, 3, 8),
        (1, 2100, 8),
        None,
        {"causal": "bottom_right", "window": (1500, 0), "dropout": 0.5, "seed": 1},
    ),
}
