"""Optimizer steps on plain arrays, and the reading of their options."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, TypeAlias, get_args

from fewbits.arrays import transfers
from fewbits.arrays.buffers import Array, Number, as_buffer, device_of, resident
from fewbits.formats import rounding
from fewbits.formats.dtypes import FLOAT32
from fewbits.formats.float_mode import as_double
from fewbits.ops.optimizers import batches
from fewbits.plan.calls import Rates, Role, Rule, UpdateMode

Options: TypeAlias = Mapping[str, Any]  # by the names in a parameter group of torch's optimizers


def _number(name: str, what: str, x: Any, low: float = 0.0, below: float = math.inf) -> float:
    if type(x) not in (int, float):
        if x is None or isinstance(x, bool | str) or as_buffer(name, x).spec.size != 1:
            raise TypeError(f"{name}: {what} is {x!r}, but must be one number.")
        x = as_double(transfers.fetch(name, x))
    if not (low <= x < below and abs(x) <= FLOAT32.max):
        limits = f", at least {low:g}" if low > -math.inf else ""
        limits += f", below {below:g}" if below < math.inf else ""
        raise ValueError(f"{name}: {what} is {x}, but must be finite{limits}.")
    return float(x)


def _learning_rate(name: str, lr: Any) -> Number:
    """A rate on a GPU stays there unchecked, since reading it would wait for the stream."""
    if device_of(lr) != "cpu" and (buffer := as_buffer(name, lr)).spec.size == 1:
        return resident(name, "lr", buffer, buffer.spec)
    return _number(name, "lr", lr)


def checked_update(name: str, update: UpdateMode) -> UpdateMode:
    if not isinstance(update, str) or update not in get_args(UpdateMode):
        raise ValueError(f"{name}: unknown update {update!r}. Use stochastic, kahan or nearest.")
    return update


def _count(name: str, step: Any) -> int:
    if (count := _number(name, "step", step, low=1)) % 1:
        raise ValueError(f"{name}: step is {step}, but must be a whole number, counting from 1.")
    return int(count)


def _shared(name: str, options: Options, grad_scale: Any) -> Rates:
    unscale = 1 / _number(name, "grad_scale", grad_scale, low=FLOAT32.smallest_normal)
    return Rates(
        _learning_rate(name, options["lr"]),
        _number(name, "weight_decay", options["weight_decay"]),
        unscale=-unscale if options["maximize"] else unscale,
    )


def read_sgd(name: str, options: Options, step: Any, grad_scale: Any) -> tuple[Rule, Rates]:
    rates, keep = _shared(name, options, grad_scale), _number(name, "momentum", options["momentum"])
    dampening = _number(name, "dampening", options["dampening"], low=-math.inf)
    if options["nesterov"] and (dampening or not keep):
        raise ValueError(f"{name}: nesterov needs a momentum, and no dampening.")
    take = 1.0 if step is not None and _count(name, step) == 1 else 1 - dampening
    update, nesterov = checked_update(name, options["update"]), bool(options["nesterov"])
    rule = Rule("sgd", update, "coupled" if rates.decay else None, nesterov)
    return rule, rates._replace(keep=keep, take=take)


def read_adam(name: str, options: Options, step: Any, grad_scale: Any) -> tuple[Rule, Rates]:
    rates, count, betas = _shared(name, options, grad_scale), _count(name, step), options["betas"]
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise TypeError(f"{name}: betas is {betas!r}, but must be a pair of numbers.")
    first, second = (_number(name, "a beta", beta, below=1) for beta in betas)
    rule = Rule("adam", checked_update(name, options["update"]))
    if rates.decay:
        rule = rule._replace(decay="decoupled" if options["decoupled_weight_decay"] else "coupled")
    return rule, rates._replace(
        keep=first,
        take=1 - first,
        unbias=1 / (1 - first**count),
        keep2=second,
        take2=1 - second,
        unbias2=1 / math.sqrt(1 - second**count),
        eps=_number(name, "eps", options["eps"]),
    )


def step_key(name: str, seed: int | None, step: Any) -> int | None:
    """The key of one step's random bits, or None if there is no seed."""
    if seed is None:
        return None
    key = rounding.key_of_seed(name, seed)
    if step is None:
        raise ValueError(
            f"{name}: with a seed alone, every step would round the same way. Pass step= as well."
        )
    return rounding.key_of_seed(name, key + _count(name, step))


def _run(name: str, rule: Rule, rates: Rates, key: int | None, given: dict[Role, Any]) -> None:
    if (rule.update == "kahan") != ("compensation" in given):
        raise ValueError(
            f'{name}: update="kahan" and compensation= go together. The compensation is an array '
            "of the parameter's shape that starts as bfloat16 zeros."
        )
    many = isinstance(given["param"], list | tuple)
    columns = {role: x if many else [x] for role, x in given.items()}
    count = len(columns["param"])
    for role, column in columns.items():
        if not isinstance(column, list | tuple) or len(column) != count:
            raise ValueError(
                f"{name}: param is a list of {count}, so {batches.argument_name(rule, role)} must "
                "be one too."
            )
    streams = tuple((i, 0) for i in range(count))
    batches.run(name, [batches.Update(rule, rates, key, columns, streams)])


def momentum_sgd_update(
    grad: Array,
    momentum_buffer: Array,
    lr: float | Array,
    param: Array,
    *,
    momentum: float = 0.0,
    nesterov: bool = False,
    weight_decay: float = 0.0,
    fp32_update: bool = False,
) -> None:
    """Caffe2's FP16MomentumSGDUpdate, in place, with the same bits on every device.

    Each line is rounded once, to the arrays' format or with `fp32_update` to float32, and so are
    the three numbers. Small steps are lost: to keep them, use `sgd_step`.

        d = weight_decay * param + grad
        t = momentum * momentum_buffer
        momentum_buffer = lr * d + t
        grad = momentum_buffer, or with nesterov round(momentum * it + it) - t
        param = param - grad

    Args:
        grad, momentum_buffer, param: of one shape, and all float16, bfloat16 or float32.
        lr: a number, or an array of one element. A float32 array on the GPU is read there.

    >>> grad, buffer, param = (fb.full(1, x, "fp16") for x in (2, 1, 8))
    >>> momentum_sgd_update(grad, buffer, 0.25, param, momentum=0.5)
    >>> grad.item(), buffer.item(), param.item()
    (1.0, 1.0, 7.0)
    """
    name = "momentum_sgd_update"
    decay, keep = _number(name, "weight_decay", weight_decay), _number(name, "momentum", momentum)
    rule = Rule("caffe2", nesterov=bool(nesterov), fp32_update=bool(fp32_update))
    given: dict[Role, Any] = {"param": param, "grad": grad, "momentum": momentum_buffer}
    _run(name, rule, Rates(_learning_rate(name, lr), decay, keep=keep), 0, given)


def sgd_step(
    param: Array,
    grad: Array,
    momentum_buffer: Array | None = None,
    *,
    lr: float | Array,
    momentum: float = 0.0,
    dampening: float = 0.0,
    weight_decay: float = 0.0,
    nesterov: bool = False,
    maximize: bool = False,
    update: UpdateMode = "stochastic",
    compensation: Array | None = None,
    grad_scale: float = 1.0,
    step: int | None = None,
    seed: int | None = None,
) -> None:
    """One step of `torch.optim.SGD`, in place. See `adamw_step` for the arrays and the options.

    `momentum_buffer` starts as zeros, and goes with a `momentum`. As in torch, step 1 is not
    dampened. A `seed` needs a `step`.

    >>> param, grad = fb.ones(10_000, "bf16"), fb.ones(10_000, "bf16")
    >>> sgd_step(param, grad, lr=0.001, step=1, seed=0)  # to nearest, none would move
    >>> round(fb.mean(param, dtype="float32").item(), 4)
    0.999
    """
    options = {
        "lr": lr,
        "momentum": momentum,
        "dampening": dampening,
        "weight_decay": weight_decay,
        "nesterov": nesterov,
        "maximize": maximize,
        "update": update,
    }
    rule, rates = read_sgd("sgd_step", options, step, grad_scale)
    if rates.keep and momentum_buffer is None:
        raise ValueError("sgd_step: a momentum needs a momentum_buffer, which starts as zeros.")
    given: dict[Role, Any] = {"param": param, "grad": grad}
    if rates.keep:
        given["momentum"] = momentum_buffer
    if compensation is not None:
        given["compensation"] = compensation
    _run("sgd_step", rule, rates, step_key("sgd_step", seed, step), given)


def adamw_step(
    param: Array,
    grad: Array,
    exp_avg: Array,
    exp_avg_sq: Array,
    *,
    step: int,
    lr: float | Array = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
    decoupled_weight_decay: bool = True,
    max_exp_avg_sq: Array | None = None,
    maximize: bool = False,
    update: UpdateMode = "stochastic",
    compensation: Array | None = None,
    grad_scale: float = 1.0,
    seed: int | None = None,
) -> None:
    """One step of `torch.optim.AdamW`, in place, in one pass, in float32 (float64 for float64).

    Args:
        param, grad: float arrays of 16 bits or more, of one shape and type. For many parameters
            in one launch, make every array a list.
        exp_avg, exp_avg_sq: the moments, which start as zeros, in bfloat16, float32 or the
            parameter's type. Only `exp_avg` may be float16, in which the others would underflow.
        step: counts from 1.
        lr: a number, or an array of one element. A float32 array on the GPU is read there.
        decoupled_weight_decay: False gives Adam.
        max_exp_avg_sq: if given, AMSGrad's running maximum.
        update: "stochastic" rounds everything of 16 bits stochastically. "kahan" does so too, but
            rounds the parameter to nearest and keeps the rest in `compensation`, which starts as
            bfloat16 zeros. "nearest" loses small changes.
        grad_scale: what the gradient is divided by. `grad` itself is left as it is.
        seed: makes the rounding a function of it, the step and the element's position. Without
            it, the bits for torch tensors come from torch's generator.

    >>> param, grad = fb.ones(10_000, "bf16"), fb.ones(10_000, "bf16")
    >>> moments = [fb.zeros(10_000, "bf16") for _ in range(2)]
    >>> for step in range(1, 201):
    ...     adamw_step(param, grad, *moments, step=step, weight_decay=0, seed=0)
    >>> round(fb.mean(param, dtype="float32").item(), 2)
    0.8
    """
    options = {
        "lr": lr,
        "betas": betas,
        "eps": eps,
        "weight_decay": weight_decay,
        "decoupled_weight_decay": decoupled_weight_decay,
        "maximize": maximize,
        "update": update,
    }
    rule, rates = read_adam("adamw_step", options, step, grad_scale)
    given: dict[Role, Any] = {"param": param, "grad": grad}
    given |= {"momentum": exp_avg, "variance": exp_avg_sq}
    if max_exp_avg_sq is not None:
        given["max_variance"] = max_exp_avg_sq
    if compensation is not None:
        given["compensation"] = compensation
    _run("adamw_step", rule, rates, step_key("adamw_step", seed, step), given)
