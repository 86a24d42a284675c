"""Train a small language model in several ways, and plot the losses: `python examples/train.py`.

The text is Python's own language reference, as its `pydoc_data` package ships it.
"""

import sys
from functools import partial
from itertools import cycle
from pydoc_data.topics import topics

import torch

import fewbits as fb
import fewbits.torch as fbt

CONTEXT, BATCH, LEARNING_RATE = 8, 256, 2e-4
TEXT = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")))
WAYS = {
    "float32": (torch.float32, torch.optim.AdamW),
    "bf16, torch's AdamW": (torch.bfloat16, torch.optim.AdamW),
    "bf16, fewbits' AdamW": (torch.bfloat16, fbt.optim.AdamW),
    "fp16, fewbits' AdamW": (torch.float16, fbt.optim.AdamW),
    "8-bit state": (torch.bfloat16, partial(fbt.optim.AdamW, state_dtype="int8")),
    **{
        f"products in {recipe}": (torch.float32, torch.optim.AdamW, recipe)
        for recipe in ("fp8", "fp8-block", "mxfp8", "nvfp4")
    },
}


class Model(torch.nn.Module):
    """Guesses a character from the eight before it."""

    def __init__(self, width):
        super().__init__()
        self.embedding = torch.nn.Embedding(128, 16)
        self.hidden, self.head = torch.nn.Linear(16 * CONTEXT, width), torch.nn.Linear(width, 128)

    def forward(self, starts):
        characters = TEXT[starts[:, None] + torch.arange(CONTEXT + 1)]
        x = self.embedding(characters[:, :-1]).flatten(1)
        logits = self.head(fb.gelu(self.hidden(x)))
        return torch.nn.functional.cross_entropy(logits.float(), characters[:, -1])


def losses(dtype, optimizer_class, recipe=None, steps=6000, width=512):
    """On the last tenth of the text, which is not trained on, at 31 even intervals."""
    torch.manual_seed(0)
    model, split = Model(width).to(dtype), len(TEXT) * 9 // 10
    if recipe:
        fbt.train_in_(model, recipe, filter=lambda name, layer: True)  # the head too
    optimizer = optimizer_class(model.parameters(), lr=LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    scaler, curve = torch.amp.GradScaler("cpu", enabled=dtype == torch.float16), []
    for step in range(steps + 1):
        if step % (steps // 30) == 0:
            with torch.no_grad():
                curve.append(model(torch.arange(split, len(TEXT) - CONTEXT, 5)).item())
        optimizer.zero_grad()
        scaler.scale(model(torch.randint(split - CONTEXT, (BATCH,)))).backward()
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
    return curve


def main(path="training.svg", steps=6000):
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for (name, way), style in zip(WAYS.items(), cycle(("-", "--", ":"))):
        curve = losses(*way, steps=steps)
        print(label := f"{name}: {curve[-1]:.3f}")
        axes.plot(range(0, steps + 1, steps // 30)[1:], curve[1:], style, label=label)
    axes.set(xlabel="step", ylabel="held-out loss, in nats per character")
    axes.legend(frameon=False, fontsize="small", ncols=2)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fewbits"}):
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:2])
