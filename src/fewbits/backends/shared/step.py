"""The optimizers' arithmetic: from the codes of parameters and their state to the new codes."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from fewbits.backends.shared.decode import decode
from fewbits.backends.shared.encode import encode, random_word
from fewbits.backends.shared.exact import bits_of, is_finite, larger
from fewbits.backends.shared.types import F32, F64, U8, U16, U32, U64
from fewbits.backends.shared.values import Isa, V, maximum, select
from fewbits.formats.dtypes import BFLOAT16, FLOAT16, FLOAT32, Format
from fewbits.formats.rounding import NOISE_BITS, for_store
from fewbits.plan.calls import Role, Rule


def step(
    isa: Isa[V], rule: Rule, codes: Mapping[Role, V], number: Callable[[str], V], index: V, key: V
) -> dict[Role, V]:
    """One optimizer step on lanes of elements. It returns the codes of each role that changes.

    `number` gives a field of `Rates` by name, in the rule's `work`. `index` is the elements' 32-bit
    row-major index, which with `key` decides stochastic rounding. State in bytes comes and goes as
    bfloat16: see `widened` and `narrowed`.
    """
    formats, work = dict(as_floats(rule).formats), rule.work
    old = {role: decode(isa, codes[role], fmt, work) for role, fmt in formats.items()}

    def stored(role: Role, values: V) -> V:
        if not (rule.is_stochastic(role) or role in rule.in_bytes):
            return encode(isa, values, formats[role], for_store(formats[role]))
        # Few bits stand for the middle of their interval, so that the rounding has no bias.
        (shift, bits), word = rule.draw(role), random_word(index.to(U64), key)
        random = (word >> shift & (1 << bits) - 1) << NOISE_BITS - bits
        random = random if bits == 16 else random | 1 << NOISE_BITS - bits - 1
        if role in rule.in_bytes:
            return _to_level(values, random)
        return encode(isa, values, formats[role], for_store(formats[role], "stochastic"), random)

    if rule.kind == "caffe2":
        new = _caffe2(isa, rule, old, number)
        return {role: stored(role, values) for role, values in new.items()}
    param, grad = old["param"], old["grad"] * number("unscale")
    if rule.decay == "coupled":
        grad += param * number("decay")
    direction, new = (_adam if rule.kind == "adam" else _sgd)(rule, old, grad, number)
    if rule.decay == "decoupled":
        direction += param * number("decay")
    update = direction * number("lr")
    results = {role: stored(role, values) for role, values in new.items()}
    if "compensation" not in old:
        return results | {"param": stored("param", param - update)}
    pending = old["compensation"] - update
    results["param"] = stored("param", param + pending)
    # Kahan summation: keep what rounding the parameter lost, to add it in the next step.
    left = (param - decode(isa, results["param"], formats["param"], work)) + pending
    return results | {"compensation": stored("compensation", select(is_finite(left), left, 0.0))}


def as_floats(rule: Rule) -> Rule:
    """The rule with bfloat16 in place of any bytes and their scales."""
    own = (pair for pair in rule.formats if pair[0] not in rule.in_bytes.values())
    return rule._replace(formats=tuple((r, BFLOAT16 if r in rule.in_bytes else x) for r, x in own))


def _to_level(values: V, random: V) -> V:
    """Round stochastically to a bfloat16 code whose last 4 bits are zero."""
    noise = random >> NOISE_BITS - 20
    return select(values.ne(values), 0x7FC0, values.view(U32) + noise >> 16 & 0xFFF0).to(U16)


def widened(role: Role, codes: V, scale: V) -> V:
    """The bfloat16 codes of state in bytes."""
    codes, scale = codes.to(U8).to(U16), scale.to(U16)
    if role != "momentum":
        return codes + scale << 4
    return select((codes & 127).eq(0), 0, (codes & 127) + scale << 4 | (codes & 128) << 8)


def narrowed(role: Role, codes: V, largest: Callable[[V], V]) -> tuple[V, V]:
    """The inverse of `widened`: bytes, and scales. `largest` finds each block's maximum."""
    levels, most = (codes & 0x7FFF) >> 4, 127 if role == "momentum" else 255
    scale = maximum(largest(levels), most) - most
    above = maximum(levels, scale) - scale
    return (above | codes >> 8 & 128 if role == "momentum" else above).to(U8), scale


def _sgd(
    rule: Rule, old: Mapping[Role, V], grad: V, number: Callable[[str], V]
) -> tuple[V, dict[Role, V]]:
    if "momentum" not in old:
        return grad, {}
    momentum = old["momentum"] * number("keep") + grad * number("take")
    return grad + momentum * number("keep") if rule.nesterov else momentum, {"momentum": momentum}


def _adam(
    rule: Rule, old: Mapping[Role, V], grad: V, number: Callable[[str], V]
) -> tuple[V, dict[Role, V]]:
    momentum = old["momentum"] * number("keep") + grad * number("take")
    variance = old["variance"] * number("keep2") + grad * number("take2") * grad
    new: dict[Role, V] = {"momentum": momentum, "variance": variance}
    if "max_variance" in old:
        new["max_variance"] = variance = larger(old["max_variance"], variance)
    size = variance.sqrt() * number("unbias2") + number("eps")
    return momentum * number("unbias") / size, new


def _caffe2(
    isa: Isa[V], rule: Rule, old: Mapping[Role, V], number: Callable[[str], V]
) -> dict[Role, V]:
    """Caffe2's SGD, with every operation rounded to `fmt`. Only FMAs need more than float32."""
    fmt = FLOAT32 if rule.fp32_update else dict(rule.formats)["param"]
    assert isinstance(fmt, Format)

    def rounded(x: V) -> V:
        return decode(isa, encode(isa, x, fmt, for_store(fmt)), fmt, FLOAT32)

    def fused(a: V, b: V, c: V) -> V:
        return rounded(_unrounded_fma(isa, a, b, c, fmt))

    param, grad = old["param"], old["grad"]
    lr, keep, decay = (rounded(number(name)) for name in ("lr", "keep", "decay"))
    decayed = fused(param, decay, grad)
    grad = select(is_finite(param), decayed, select(decay.eq(0), grad, decayed))
    kept = rounded(old["momentum"] * keep)
    update = momentum = fused(grad, lr, kept)
    if rule.nesterov:
        update = rounded(fused(momentum, keep, momentum) - kept)
    return {"param": param - update, "grad": update, "momentum": momentum}


def _unrounded_fma(isa: Isa[V], a: V, b: V, c: V, fmt: Format) -> V:
    """A value that rounds to `fmt` as the exact a * b + c would.

    The product is exact in the wider type, and the sum is rounded to odd, so it is never a tie.
    """
    if fmt == FLOAT32 and isa.fuses:
        return isa.multiply_add(a, b, c)
    a, b, c = (x.to(F32 if fmt == FLOAT16 else F64) for x in (a, b, c))
    product = a * b
    total = product + c
    seen = total - product
    error = (product - (total - seen)) + (c - seen)
    bits = bits_of(total)
    odd = select((bits ^ bits_of(error)) < 0, bits - 1, bits) | 1
    return select((error < 0.0) | (error > 0.0), odd, bits).view(total.type[1])
