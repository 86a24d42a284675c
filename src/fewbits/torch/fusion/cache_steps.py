"""A cache's part in a recorded step.

The model is recorded on a stand-in, whose lengths are symbols. A replay writes the new keys and
values beyond those that the real cache holds, and counts them in only when it has succeeded.
Layers that are equally full form a *group*, which shares its symbols.
"""

from __future__ import annotations

import copy
from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import DynamicCache, DynamicLayer, EncoderDecoderCache

from fewbits.formats.dtypes import DType, resolve
from fewbits.formats.schemes import Scheme
from fewbits.ops.chains import rows
from fewbits.ops.chains.attention import Rows
from fewbits.ops.chains.flow import Given, Value
from fewbits.plan.sizes import Size, Symbol, hint, phase_of
from fewbits.plan.strided import Strided
from fewbits.torch.fusion.active import Unfit
from fewbits.torch.fusion.cache import ROOMY, Form, Roomy, capacity_for, move_in
from fewbits.torch.fusion.lengths import length
from fewbits.torch.fusion.recorder import Recorder
from fewbits.torch.fusion.replay import Arrival, Frame, Miss, TorchCall
from fewbits.torch.fusion.traced import require_no_gradients, require_plain

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_Place = tuple[int, int]  # a layer's: which of the cache's halves, and its number there


def _halves(cache: Any) -> list[Any]:
    if type(cache) is EncoderDecoderCache:
        return [cache.self_attention_cache, cache.cross_attention_cache]
    return [cache]


def _window(layer: Any) -> int | None:
    return layer.sliding_window if layer.is_sliding else None


def _form_of(x: Tensor, scheme: Scheme | None) -> Form:
    if x.ndim != 4 or x.dtype not in _FLOATS or not (x.shape[1] and x.shape[3]):
        raise Unfit("its cache holds other things than keys and values of up to 32 bits")
    return Form(x.shape[1], x.shape[3], x.dtype, scheme)


def _settle(layer: Any, scheme: Scheme | None) -> None:
    """Move a layer into a room, unless it is empty."""
    if type(layer) not in ROOMY:
        raise Unfit(f"its cache has a {type(layer).__name__}")
    if layer.get_seq_length():
        for x in (layer.keys, layer.values):
            require_plain(x)
            require_no_gradients([x])
        forms = [_form_of(x, scheme) for x in (layer.keys, layer.values)]
        (batch, _, tokens, _), window = layer.keys.shape, _window(layer)
        if layer.values.shape[:3:2] != (batch, tokens) or not (batch and tokens):
            raise Unfit("its cache has unequal numbers of keys and values")
        move_in(layer, (forms[0], forms[1]), batch, capacity_for(tokens, batch, forms, window))


class OpenCache:
    """A cache that is ready for a replay. `outline` is all that a record assumes of it."""

    def __init__(self, cache: Any, scheme: Scheme | None) -> None:
        self.cache, self.halves, self.scheme = cache, _halves(cache), scheme
        self.leaders: list[Any] = []  # the first layer of each group
        self.groups: dict[_Place, int] = {}
        known: dict[Hashable, int] = {}
        outline: list[Hashable] = [tuple(getattr(cache, "is_updated", {}).items())]
        for side, half in enumerate(self.halves):
            if type(half) is not DynamicCache or half.offloading:
                raise Unfit(f"its cache is a {type(half).__name__}, or is offloaded")
            outline.append(half.layer_class_to_replicate)
            for number, layer in enumerate(half.layers):
                if not isinstance(layer, Roomy):
                    _settle(layer, scheme)
                window, seen = _window(layer), layer.get_seq_length()
                if window is not None and (layer.record_past or window < 2):
                    raise Unfit("its cache keeps what has left the window, as for a draft model")
                if not seen and isinstance(layer, Roomy):
                    layer.move_out()
                key = side, window, seen, layer.extent if seen else None
                if (group := known.setdefault(key, len(known))) == len(self.leaders):
                    self.leaders.append(layer)
                self.groups[side, number] = group
                outline.append((group, window, seen and (layer.forms, layer.extent.batch > 1)))
        self.outline = tuple(outline)

    def layer(self, place: _Place) -> Any:
        half = self.halves[place[0]]
        while len(half.layers) <= place[1]:
            half.layers.append(half.layer_class_to_replicate())
        return half.layers[place[1]]


class _Group(NamedTuple):
    batch: Size
    kept: Size
    seen: Size


def _lengths(layer: Any) -> tuple[int, int, int]:
    if not (seen := layer.get_seq_length()):
        return 0, 0, 0
    return layer.extent.batch, layer.extent.stop - layer.extent.start, seen


def _bind(symbols: list[tuple[int, int, Symbol]], frame: Frame, _: Any) -> None:
    """Each symbol is listed with its group, and its place among the `_lengths`."""
    found = list(map(_lengths, frame.cache.leaders))
    frame.sizes.update({symbol: found[group][i] for group, i, symbol in symbols})


class _Reserve:
    """Finds the rooms of some layers of one group, with space for `new` more tokens."""

    def __init__(self, batch: Size, kept: Size, new: Size) -> None:
        self.batch, self.new, self.reads = batch, new, list[Value]()
        self.phase = phase_of([batch, new])
        self.start, self.capacity = Symbol(0, self.phase), Symbol(hint(kept + new) + 2, self.phase)
        self.layers: list[tuple[_Place, tuple[Form, Form], list[Given]]] = []

    def add(self, place: _Place, forms: tuple[Form, Form]) -> list[list[Given]]:
        """The arrays of one more layer's keys, and those of its values."""

        def arrays(form: Form) -> list[Given]:
            parts: list[tuple[DType, int]] = [(resolve("fuse_", form.dtype), form.width)]
            parts = (
                list(rows.parts_of_a_row(form.scheme, form.width).values())
                if form.scheme
                else parts
            )
            outer = self.batch, form.heads, self.capacity.size
            return [Given(dtype, Strided.dense((*outer, n)), self.phase) for dtype, n in parts]

        keys, values = map(arrays, forms)
        self.layers.append((place, forms, keys + values))
        return [keys, values]

    def run(self, frame: Frame) -> None:
        batch, new, first = frame.sizes[self.batch], frame.sizes[self.new], None
        for place, forms, nodes in self.layers:
            layer = frame.cache.layer(place)
            if not isinstance(layer, Roomy) or layer.extent.stop + new > layer.extent.capacity:
                every = [form for _, pair, _ in self.layers for form in pair]
                capacity = capacity_for(_lengths(layer)[1] + new, batch, every, _window(layer))
                if isinstance(layer, Roomy):
                    layer.fill(layer.kept(), layer.extent.batch, capacity)
                else:
                    move_in(layer, forms, batch, capacity)
            first = first or layer.extent
            if layer.extent != first or first.batch != batch or layer.forms != forms:
                raise Miss("the cache is for another batch or model")
            frame.tensors.update(zip(nodes, layer.parts, strict=True))
        assert first
        frame.sizes.update({self.start: first.start, self.capacity: first.capacity})


class _Commit:
    """Counts the new tokens in."""

    phase = 0

    def __init__(self, reserves: list[_Reserve], is_updated: dict[int, bool] | None) -> None:
        self._reserves, self._is_updated, self.reads = reserves, is_updated, list[Value]()

    def run(self, frame: Frame) -> None:
        for reserve in self._reserves:
            new, layers = (
                frame.sizes[reserve.new],
                [frame.cache.layer(x[0]) for x in reserve.layers],
            )
            extent, window = layers[0].extent, _window(layers[0])
            stop = extent.stop + new
            start = max(extent.start, stop - window + 1) if window else extent.start
            changes = {"extent": extent._replace(start=start, stop=stop), "is_initialized": True}
            changes |= {"cumulative_length": layers[0].cumulative_length + new} if window else {}
            for layer in layers:
                vars(layer).update(changes, device=_CPU)
        if self._is_updated is not None:
            frame.cache.cache.is_updated.update(self._is_updated)


_CPU = torch.device("cpu")


class StandIn:
    """What the model is given in place of a cache, while it is recorded."""

    def __init__(self, recorder: Recorder, real: OpenCache) -> None:
        self.recorder, self.scheme = recorder, real.scheme
        self._symbols: list[tuple[int, int, Symbol]] = []
        self.groups = [self._group(number, layer) for number, layer in enumerate(real.leaders)]
        self._reserves: dict[Hashable, _Reserve] = {}
        halves = [copy.copy(half) for half in real.halves]
        for side, half in enumerate(halves):
            pairs = enumerate(half.layers)
            half.layers = [self._layer((side, i), real.groups[side, i], x) for i, x in pairs]
            if half.layer_class_to_replicate is DynamicLayer:
                half.layer_class_to_replicate = partial(self._another, side, half.layers)
            elif half.layer_class_to_replicate:
                raise Unfit(f"its cache has a {half.layer_class_to_replicate.__name__}")
        self.cache = halves[0] if len(halves) == 1 else copy.copy(real.cache)
        if len(halves) > 1:
            self.cache.self_attention_cache, self.cache.cross_attention_cache = halves
            self.cache.is_updated = dict(real.cache.is_updated)
        self._parts = [(x, dict(vars(x))) for x in (self.cache, *halves)]
        recorder.argument(self.cache, partial(_bind, self._symbols))

    def _group(self, number: int, layer: Any) -> _Group:
        sizes: list[Size] = []
        for i, n in enumerate(_lengths(layer)):
            if i == 2 and not layer.is_sliding:
                sizes.append(sizes[1])
            elif n > (i == 0):
                self._symbols.append((number, i, Symbol(n, grows=i > 0)))
                sizes.append(self._symbols[-1][2].size)
            else:
                sizes.append(n)
        return _Group(*sizes)

    def _layer(self, place: _Place, group: int, real: Any) -> _Layer:
        kind = _SlidingLayer if real.is_sliding else _Layer
        return kind(self, place, group, real)

    def _another(self, side: int, layers: list[_Layer]) -> _Layer:
        if _Group(0, 0, 0) not in self.groups[-1:]:
            self.groups.append(_Group(0, 0, 0))
        return _Layer(self, (side, len(layers)), len(self.groups) - 1, DynamicLayer())

    def reserve(self, place: _Place, group: int, batch: Size, new: Size) -> _Reserve:
        if (key := (place[0], group, batch, new)) not in self._reserves:
            self._reserves[key] = _Reserve(batch, self.groups[group].kept, new)
            self.recorder.noted.works.append(self._reserves[key])
        return self._reserves[key]

    def finish(self) -> None:
        for part, before in self._parts:
            if vars(part).keys() != before.keys() or any(
                vars(part)[k] is not x for k, x in before.items()
            ):
                raise Unfit("it keeps something of its own in the cache")
        growing = [reserve for reserve in self._reserves.values() if reserve.new != 0]
        self.recorder.noted.effects.append(
            _Commit(growing, getattr(self.cache, "is_updated", None))
        )
        vars(self).clear()  # its layers refer to it, and the cycle would hold the model's tensors


class _Layer(DynamicLayer):
    """A layer of a stand-in. The model may call it and read it, but set nothing on it."""

    _owner: StandIn

    def __init__(self, owner: StandIn, place: _Place, group: int, real: Any) -> None:
        batch, kept, seen = owner.groups[group]
        forms = real.forms if kept != 0 else None
        self.__dict__.update(_owner=owner, _place=place, _group=group, _forms=forms, _pair=None)
        self.__dict__.update(_batch=batch, _kept=kept, _seen=seen, _is_updated=False)
        self.__dict__.update(is_initialized=kept != 0, device=_CPU, record_past=False)
        self.__dict__.update(sliding_window=_window(real)) if real.is_sliding else None

    def __setattr__(self, name: str, value: Any) -> None:
        raise Unfit(f"it sets the {name} of a layer of its cache")

    @property
    def cumulative_length(self) -> Any:
        return length(self._seen, self._owner.recorder.flow.assume)

    def get_seq_length(self) -> Any:
        return self.cumulative_length

    @property
    def keys(self) -> Any:
        return self._held()[0]

    @property
    def values(self) -> Any:
        return self._held()[1]

    def _held(self) -> Any:
        if self._is_updated and self.is_sliding:
            raise Unfit("it reads a sliding window that it has just added to")
        if self._pair is None and self._forms:
            with self._owner.recorder.following(False):
                self.__dict__["_pair"] = self._extended(0, (None, None))
        return self._pair or (None, None)

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        recorder, pair = self._owner.recorder, (key_states, value_states)
        with recorder.following(False):
            scheme = self._forms[0].scheme if self._forms else self._owner.scheme
            forms = tuple(_form_of(x, scheme) for x in pair)
            k, v = (recorder.traced(x).value for x in pair)
            assume, batch = recorder.flow.assume, self._batch if self._forms else k.shape[0]
            for x, form in zip((k, v), forms, strict=True):
                shape = batch, form.heads, k.shape[2], form.width
                if not all(map(assume.equal, x.shape, shape)) or not assume.less(0, k.shape[2]):
                    raise Unfit("its keys and values do not fit its cache")
            if self._is_updated or self._forms not in (None, forms):
                raise Unfit("it adds to a layer of its cache twice, or in another shape")
            self.__dict__.update(_forms=forms, _batch=batch)
            result = self._extended(k.shape[2], (k, v))
        seen = self._seen + k.shape[2]
        self.__dict__.update(_pair=result, _seen=seen, _is_updated=True, is_initialized=True)
        return result

    def _extended(self, new: Size, given: tuple[Value | None, Value | None]) -> tuple[Tensor, ...]:
        reserve = self._owner.reserve(self._place, self._group, self._batch, new)
        each = zip(self._forms, reserve.add(self._place, self._forms), given, strict=True)
        return tuple(self._tensor(reserve.start.size, new, *one) for one in each)

    def _tensor(
        self, start: Size, new: Size, form: Form, arrays: list[Given], x: Value | None
    ) -> Tensor:
        """All the keys or all the values, once `x` has been added to them."""
        recorder, flow = self._owner.recorder, self._owner.recorder.flow
        added = (
            [None] * len(arrays)
            if x is None
            else rows.quantize(flow, x, form.scheme)
            if form.scheme
            else [x]
        )
        parts = []
        for array, part in zip(arrays, added, strict=True):
            into = Value(array, array.view.narrowed(2, start + self._kept, new))
            node = flow.store(part, into) if part else array
            parts.append(Value(node, array.view.narrowed(2, start, self._kept + new)))
        shape = (*parts[0].shape[:3], form.width)
        if form.scheme is None:
            return recorder.stand_in(parts[0], shape, form.dtype, None)

        def dequantized() -> Value:
            recorder.noted.works.append(work := TorchCall("dequantize", form.values, parts, {}))
            node = Given(resolve("fuse_", form.dtype), Strided.dense(shape), work.phase)
            work.results = [Arrival(node, form.dtype, shape)]
            return node.value

        return recorder.stand_in(
            dequantized, shape, form.dtype, Rows(tuple(parts), form.width, form.scheme)
        )


class _SlidingLayer(_Layer, cache_utils.DynamicSlidingWindowLayer):
    pass
