"""Whether to replay a call of a model, to record it first, or to leave it to torch."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fewbits.arrays.libraries import imported
from fewbits.backends.cpu.jit.compiler import host
from fewbits.formats.schemes import Scheme
from fewbits.plan import dispatch
from fewbits.torch.converting import trim_memory
from fewbits.torch.fusion import watch
from fewbits.torch.fusion.active import Unfit, active
from fewbits.torch.fusion.recorder import Recorder
from fewbits.torch.fusion.replay import Miss, Record
from fewbits.torch.fusion.traced import require_no_gradients, require_plain
from fewbits.torch.fusion.trees import CONSTANTS, mapped

if TYPE_CHECKING:
    from fewbits.torch.fusion.cache_steps import OpenCache

_jit: Any = torch.jit
_MOST_KINDS, _MOST_PATHS = 32, 8  # of calls that have records, and records for one kind
# A model that needs a new record for every call would be slower than it was. So records are
# rationed: this many at first, and then one for so many calls.
_FIRST_RECORDS, _CALLS_PER_RECORD = 24, 32


class _Arguments:
    """A call's arguments: those that vary from replay to replay, and an outline of the rest."""

    def __init__(self, args: Any, kwargs: dict[str, Any], integers_vary: bool) -> None:
        self.given, self._integers_vary = (args, kwargs), integers_vary
        self.varying: list[Any] = []
        self.cache: Any = None
        self._cache_class = getattr(imported("transformers.cache_utils"), "Cache", ())
        self._places: dict[int, int] = {}
        self.outline = self._outline(self.given)

    def _varies(self, x: object) -> bool:
        return self._integers_vary and type(x) is int and x > 1

    def _outline(self, x: Any) -> Any:
        if self._varies(x):
            self.varying.append(x)
            return int
        if isinstance(x, CONSTANTS):
            return type(x), x.hex() if isinstance(x, float) else x
        if isinstance(x, tuple | list):
            return type(x), *map(self._outline, x)
        if isinstance(x, dict):
            return type(x), *x, *map(self._outline, x.values())
        if id(x) in self._places:
            return self._places[id(x)]
        self._places[id(x)] = len(self.varying)
        self.varying.append(x)
        if isinstance(x, self._cache_class) and self.cache is None:
            self.cache = x
            return type(x)
        if not isinstance(x, Tensor):
            raise Unfit(f"an argument is a {type(x).__name__}")
        require_plain(x)
        if torch.autograd.forward_ad.unpack_dual(x).tangent is not None:  # type: ignore[no-untyped-call]
            raise Unfit("it needs gradients")
        return x.dtype, x.shape if isinstance(x, nn.Parameter) else tuple(
            min(n, 2) for n in x.shape
        )

    def stand_ins(self, recorder: Recorder, cache: OpenCache | None) -> tuple[Any, Any]:
        """What the model is given while it is recorded, and the stand-in for its cache if any."""
        made: dict[int, Any] = {}
        stand_in = None
        # A padding mask has a column for each token so far.
        growing = {x.get_seq_length() + 1 for x in cache.leaders} if cache else set()

        def change(x: Any) -> Any:
            nonlocal stand_in
            if self._varies(x):
                return recorder.integer_argument(x)
            if isinstance(x, Tensor) and id(x) not in made:
                made[id(x)] = recorder.tensor_argument(x, x.ndim > 1 and x.shape[-1] in growing)
            elif cache and x is self.cache and id(x) not in made:
                from fewbits.torch.fusion.cache_steps import StandIn

                stand_in = StandIn(recorder, cache)
                made[id(x)] = stand_in.cache
            return made.get(id(x), x)

        given = mapped(self.given, change, (type(self.cache),))
        return given, stand_in

    def __str__(self) -> str:
        def words(x: Tensor) -> str:
            return "x".join("1" if n == 1 else "n" for n in x.shape) or "a number"

        args, kwargs = self.given
        named = [f"{key} of {words(x)}" for key, x in kwargs.items() if isinstance(x, Tensor)]
        listed = [words(x) for x in args if isinstance(x, Tensor)][:4] + named
        if self.cache is not None:
            listed.append("a cache" if self.cache.get_seq_length() else "an empty cache")
        return ", ".join(listed)


class _ProgressLine:
    """Says on a terminal that kernels are being compiled, if that takes long."""

    def __init__(self) -> None:
        self._start = time.monotonic()

    def __call__(self, share: float) -> None:
        if time.monotonic() - self._start > 1 and sys.stderr and sys.stderr.isatty():
            line = f"fewbits: compiling this model's kernels, which are then cached: {share:.0%}"
            print(
                f"\r{line if share < 1 else ' ' * len(line)}\r", end="", file=sys.stderr, flush=True
            )


class Steps:
    """The records of one model.

    Attributes:
        records: for each kind of call, one for each path that its sizes and values have taken.
        declined: how many calls were left to torch, by the reason.
    """

    def __init__(self, kv_cache: Scheme | None = None, integers_vary: bool = False) -> None:
        self.kv_cache, self._integers_vary = kv_cache, integers_vary
        self.records: dict[tuple[Hashable, Hashable], list[Record]] = {}
        self.declined: Counter[str] = Counter()
        self._refused: dict[Hashable, str] = {}
        self._watch: watch.Watch | None = None
        self._ration = _FIRST_RECORDS * _CALLS_PER_RECORD
        self._lock = threading.RLock()

    def run(self, model: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if active.recorder is not None:  # it is part of a larger step
            return forward(*args, **kwargs)
        refusals: dict[Hashable, str] = {}
        try:
            return self._replayed(model, forward, args, kwargs, refusals)
        except Unfit as reason:
            self.declined[str(reason)] += 1
        self._ration += _CALLS_PER_RECORD * len(refusals)  # a bad call is not to use up records
        result = forward(*args, **kwargs)
        self._ration -= _CALLS_PER_RECORD * len(refusals)
        if refusals:
            self._refused = dict([*self._refused.items(), *refusals.items()][-_MOST_KINDS:])
        return result

    def _replayed(
        self, model: nn.Module, forward: Any, args: Any, kwargs: Any, refusals: dict[Hashable, str]
    ) -> Any:
        """Why not to record such a call goes in `refusals`. That holds unless the call is bad."""
        call = _Arguments(args, kwargs, self._integers_vary)
        _require_inference(model, call)
        seen = self._look_at(model)
        require_no_gradients(seen.tensors.values())
        self._ration = min(self._ration + 1, _FIRST_RECORDS * _CALLS_PER_RECORD)
        refusal = self._refused.get(call.outline)
        if refusal and not any(outline == call.outline for outline, _ in self.records):
            raise Unfit(refusal)
        cache = self._opened(call)
        kind = call.outline, cache and cache.outline
        for record in self.records.get(kind, ()):
            with contextlib.suppress(Exception):  # whatever it is, torch will raise it too
                return record.replay(call.varying, cache, _ProgressLine())
        if refusal or self._ration < _CALLS_PER_RECORD:
            raise Unfit(refusal or "it would need a new record too often")
        self._ration -= _CALLS_PER_RECORD
        try:
            record = self._recorded(model, forward, call, cache)
            result = record.replay(call.varying, cache, _ProgressLine())
        except (Unfit, Exception) as error:
            failure = f"it raises {type(error).__name__} when its lengths are symbols"
            refusals[call.outline] = str(error) if isinstance(error, Unfit | Miss) else failure
            raise Unfit(refusals[call.outline]) from None
        trim_memory()  # of the tensors that it was recorded on
        with self._lock:
            if self._watch is seen:
                paths = [record, *self.records.get(kind, ())][:_MOST_PATHS]
                self.records = dict([*self.records.items(), (kind, paths)][-_MOST_KINDS:])
        return result

    def _look_at(self, model: nn.Module) -> watch.Watch:
        """Forget the records if the model has changed. While one is made, it may seem to have."""
        with self._lock:
            if not (self._watch and self._watch.is_current(model)):
                self.records, self._refused, self._watch = {}, {}, watch.Watch(model)
            if obstacle := self._watch.obstacle or watch.global_hook():
                raise Unfit(obstacle)
            return self._watch

    def _opened(self, call: _Arguments) -> OpenCache | None:
        if call.cache is None:
            return None
        from fewbits.torch.fusion.cache_steps import OpenCache

        try:
            return OpenCache(call.cache, self.kv_cache)
        except OSError as error:
            raise Unfit(f"the system has no address space for its cache ({error})") from None

    def _recorded(
        self, model: nn.Module, forward: Any, call: _Arguments, cache: OpenCache | None
    ) -> Record:
        with self._lock:
            assert self._watch
            recorder = Recorder(self._watch.tensors)
            (args, kwargs), stand_in = call.stand_ins(recorder, cache)
            given = partial(mapped, (args, kwargs), id, (type(call.cache),))
            before = given()
            with self._watch.unchanged(model), recorder, recorder.following():
                returned = forward(*args, **kwargs)
                if active.recorder is None:
                    raise Unfit("it catches every exception, even one that ends a recording")
            if given() != before:
                raise Unfit("it changes a list or a dict among its arguments")
            noted = recorder.finish(returned, stand_in and stand_in.cache)
            self._watch.follow(noted.state.values())
        if stand_in:
            stand_in.finish()
        record = Record(noted)
        record.title = str(call)
        return record


def _require_inference(model: nn.Module, call: _Arguments) -> None:
    tensors = [x for x in call.varying if isinstance(x, Tensor)]
    require_no_gradients(chain(tensors, model.parameters()))
    if host().cannot_jit:
        raise Unfit(host().cannot_jit)
    if torch.is_autocast_enabled("cpu"):
        raise Unfit("autocast is on")
    if torch.overrides.has_torch_function(tensors) or _jit.is_tracing() or dispatch.is_steered():
        raise Unfit("it is under a torch mode, torch.jit.trace, or fewbits' use or explain")
