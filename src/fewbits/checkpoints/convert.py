"""Quantizing and dequantizing a whole checkpoint, one tensor at a time."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fewbits.arrays import rearranging
from fewbits.arrays.quantized import Quantized, blank, global_factor, with_order
from fewbits.checkpoints import accuracy, files, global_scales, llama4, models, save
from fewbits.checkpoints.ggml import choosing, writing
from fewbits.checkpoints.opened import Opened
from fewbits.checkpoints.selection import Selection
from fewbits.checkpoints.source import StoredValue, Weight
from fewbits.formats.dtypes import Format
from fewbits.formats.layout import Shape
from fewbits.formats.schemes import ScaleRule, Scheme, has_global_scale, turned
from fewbits.ops.convert.cast import cast
from fewbits.ops.convert.quantize import dequantize, quantize

Progress: TypeAlias = Callable[[int], None]  # is given each source tensor's bytes when it is done


class Layer(NamedTuple):
    """The report on one tensor of a conversion."""

    name: str
    shape: Shape
    bytes_before: int
    bytes_after: int
    kept: str | None  # why it was not converted
    error: float | None = None  # relative RMS
    scheme: str | None = None  # that it was quantized to


def _zeros(shape: Shape, dtype: Any) -> Any:
    return np.broadcast_to(np.zeros((), dtype), shape)


def _outline_of(value: Any) -> Any:
    """What has the value's types and shapes, and holds none of its memory."""
    if not isinstance(value, Quantized):
        return _zeros(value.shape, value.dtype)
    return with_order(blank(value.shape, value.scheme, global_factor(value)), value.order)


def _is_file(destination: Path) -> bool:
    return files.has_suffix(destination) or choosing.is_named(destination)


def _refuse_overlap(source: str, found: files.Files, destination: Path) -> None:
    targets = [Path(os.path.realpath(shard)) for shard in found.shards]
    if not _is_file(destination):
        targets = [found.folder, *(target.parent for target in targets)]
    if destination.exists() and any(map(destination.samefile, targets)):
        raise ValueError(f"{destination} holds the source. Choose another destination.")
    file = Path(os.path.realpath(destination))
    is_beside = files.has_suffix(file) and file.parent == found.folder.resolve()
    is_folder = not os.path.isfile(os.path.expanduser(source))
    if is_beside and is_folder and files.would_be_read(file, found.folder):
        raise ValueError(
            f"{found.folder} holds the source, and {destination.name} would be taken for its "
            "weights. Choose another destination."
        )


def _as_layers(stack: Weight) -> Iterator[Weight]:
    """Split a dense stack of Llama 4's experts into the weights of linear layers."""

    def read(part: llama4.Part) -> Any:
        dense: Any = stack.read()
        return dense[part.expert, :, part.outputs].T

    for part in llama4.parts(stack.name, stack.shape):
        shape = part.outputs.stop - part.outputs.start, stack.shape[1]
        share = stack.parts[0]._replace(shape=shape)  # of the stack's bytes
        yield Weight(part.name, shape, stack.kind, (share,), partial(read, part))


def _as_stack(name: str, experts: Sequence[Sequence[Weight]], dtype: str) -> Weight:
    """Join the layers of Llama 4's experts into a dense stack in `dtype`."""

    def values(layer: Weight) -> Any:
        value = layer.read_plain()
        return dequantize(value, dtype) if isinstance(value, Quantized) else cast(value, dtype)

    def read() -> Any:
        return np.stack([np.concatenate(list(map(values, expert))).T for expert in experts])

    first = experts[0]
    parts = tuple(p for expert in experts for w in expert for p in w.parts)
    shape = len(experts), first[0].shape[1], sum(layer.shape[0] for layer in first)
    return Weight(name, shape, dtype, parts, read)


class CheckpointConversion:
    """Converts one checkpoint. Call `quantize` or `dequantize`, and then read `warnings`."""

    def __init__(
        self, source: str, destination: Path, activations: str | None = None, is_whole: bool = False
    ) -> None:
        """With `is_whole`, the tokenizer is fetched even for a destination that takes none."""
        self._destination = Path(os.path.expanduser(destination))
        self._activations = activations
        self.files = files.locate(
            source, () if files.has_suffix(destination) and not is_whole else files.COMPANIONS
        )
        _refuse_overlap(source, self.files, self._destination)
        self._source = Opened(self.files)
        self.weights = {weight.name: weight for weight in self._source.weights}
        self.warnings: list[str] = []
        config, self._gguf = self._source.config, None
        if choosing.is_named(destination):
            if activations:
                raise ValueError("a GGUF file declares no activations. Leave out --activations.")
            shapes = {name: weight.shape for name, weight in self.weights.items()}
            self._gguf = writing.Plan(self._source.whole_folder, config, shapes)
            self.weights = {x: self.weights[x] for x in self.weights if x in self._gguf.sources}
        known = config or save.existing_config(self._destination)
        self._config = known and models.unquantized(known)

    def split_experts(self) -> None:
        """Before quantizing, give each of Llama 4's experts its own tensors."""
        if not llama4.applies(self._config):
            return
        for name, weight in list(self.weights.items()):
            if llama4.is_stack(name) and isinstance(weight.kind, str) and len(weight.shape) == 3:
                self.weights |= {layer.name: layer for layer in _as_layers(self.weights.pop(name))}

    def _reoriented(self, weight: Weight, dense: Any) -> Any:
        """Transpose gpt-oss's experts, whose inputs transformers does not keep on the last axis."""
        turns = models.is_gpt_oss_experts(weight.name, weight.shape, self._config)
        return dense.swapaxes(-1, -2) if turns else dense

    def _dense(self, weight: Weight) -> Any:
        value = weight.read_plain()
        if isinstance(value, Quantized):
            return dequantize(value)
        return self._reoriented(weight, value)

    def _global_scales(self, chosen: Sequence[str], scheme: Scheme) -> dict[str, float]:
        """Each weight's global scale. Layers that vLLM joins share one, as do a block's experts."""

        def each_dense(names: Sequence[str]) -> Iterator[Any]:
            for weight in map(self.weights.__getitem__, names):
                yield self._dense(weight)
                weight.forget()

        alike: dict[str, list[str]] = {}
        for name in chosen:
            alike.setdefault(models.EXPERT.sub("*", name), []).append(name)
        sets = [[name for key in keys for name in alike.pop(key)] for keys in models.joined(alike)]
        scales: dict[str, float] = {}
        for names in [*sets, *alike.values()]:
            scales |= dict.fromkeys(names, global_scales.shared(each_dense(names), scheme))
        return scales

    def fitted(self, scheme: Scheme, length: int) -> Scheme:
        """The scheme that the destination has in place of this one, for rows of this length."""
        return (writing.fitting(scheme, length) if self._gguf else None) or scheme

    def selects(self, selection: Selection, name: str, shape: Shape) -> bool:
        """Whether a dense matrix would get the selection's scheme, or what stands in for it."""
        weight = Weight(name, shape, "float32", (), lambda: np.empty(0))
        fits = not self._gguf or writing.fitting(selection.scheme, shape[-1])
        return bool(fits) and not selection.reason(weight, self._config, has_layers=True)

    def check(self, selection: Selection) -> None:
        """Raise what can be known now, before minutes are spent on calibrating."""
        if self._gguf:
            writing.require_scheme(selection.scheme)
        save.rehearse(
            self._destination, _is_file(self._destination), self._config, self._companions()
        )

    def _companions(self) -> dict[Path, Path] | None:
        has_any = self._source.config is not None and not _is_file(self._destination)
        return files.companions(self._source.whole_folder) if has_any else None

    def quantize(
        self,
        selection: Selection,
        rule: ScaleRule | None,
        progress: Progress,
        ready: Mapping[str, Quantized] = MappingProxyType({}),
    ) -> list[Layer]:
        """`ready` has the tensors that have been quantized already, as they are to be written."""
        scheme = selection.scheme
        if self._gguf:
            schemes, kept = selection.for_gguf(self.weights.values(), self._config)
        else:
            kept = selection.reasons_to_keep(self.weights.values(), self._config)
            schemes = {name: scheme for name in self.weights if name not in kept}
        rest = [name for name in schemes if name not in ready]
        for name in schemes.keys() & ready.keys():
            own = ready[name].scheme
            schemes[name] = turned(own) if models.is_conv1d(name, self._config) else own
        factors = self._global_scales(rest, scheme) if has_global_scale(scheme) else {}
        errors = {}

        def outline(weight: Weight) -> StoredValue:
            if weight.name in ready:
                return ready[weight.name]
            shape, is_conv1d = weight.shape, models.is_conv1d(weight.name, self._config)
            if not isinstance(weight.kind, Scheme):
                shape = self._reoriented(weight, _zeros(shape, np.uint8)).shape
            own = schemes[weight.name]
            return blank(shape, turned(own) if is_conv1d else own, factors.get(weight.name))

        def convert(weight: Weight) -> StoredValue:
            """Quantize in blocks along the inputs, which a Conv1D has on its first axis."""
            dense, is_conv1d = self._dense(weight), models.is_conv1d(weight.name, self._config)
            if weight.name in ready:
                errors[weight.name] = accuracy.relative(accuracy.squares(ready[weight.name], dense))
                return ready[weight.name]
            dense = dense.T if is_conv1d else dense
            own, factor = schemes[weight.name], factors.get(weight.name)
            q = quantize(
                dense,
                own,
                scale_rule=rule if own == scheme or rule == "search" else None,
                global_scale=factor,
            )
            errors[weight.name] = accuracy.relative(accuracy.squares(q, dense))
            return rearranging.transposed(q) if is_conv1d else q

        layers = self._run(kept, outline, convert, self._config, progress)
        return [
            x if x.kept else x._replace(error=errors[x.name], scheme=schemes[x.name].name)
            for x in layers
        ]

    def dequantize(self, dtype: Format | None, progress: Progress) -> list[Layer]:
        config = dict(self._config or {})
        key = "torch_dtype" if "torch_dtype" in config and "dtype" not in config else "dtype"
        wide = dtype.name if dtype else config.get(key)
        wide = wide if wide in ("float64", "float32", "float16") else "bfloat16"
        if self._gguf and wide == "float64":
            raise ValueError("llama.cpp runs no float64. Use float32, which is exact.")
        if "model_type" in config:
            config[key] = wide

        def outline(weight: Weight) -> Any:
            return self._reoriented(weight, _zeros(weight.shape, wide))

        def convert(weight: Weight) -> Any:
            q = weight.read()
            return self._reoriented(weight, dequantize(q, wide)) if isinstance(q, Quantized) else q

        stacks = llama4.stacks(self.weights) if llama4.applies(config) else {}
        for name, experts in stacks.items():
            layers = [list(map(self.weights.pop, names)) for names in experts]
            self.weights[name] = _as_stack(name, layers, wide)
        quantized = {name for name, w in self.weights.items() if isinstance(w.kind, Scheme)}
        plain = (name for name in self.weights if name not in quantized and name not in stacks)
        return self._run(dict.fromkeys(plain, "not quantized"), outline, convert, config, progress)

    def _run(
        self,
        kept: Mapping[str, str],
        outline: Callable[[Weight], StoredValue],
        convert: Callable[[Weight], StoredValue],
        config: models.ModelConfig,
        progress: Progress,
    ) -> list[Layer]:
        weights, last = self.weights, list[Weight]()

        def read(name: str, change: Callable[[Weight], StoredValue]) -> StoredValue:
            if last:
                last.pop().forget()
            last.append(weights[name])
            return weights[name].read() if name in kept else change(weights[name])

        def produce(name: str) -> StoredValue:
            value = read(name, convert)
            progress(weights[name].nbytes)
            return value

        outlines = ((name, read(name, outline)) for name in weights)
        if self._gguf:
            planned = {name: _outline_of(value) for name, value in outlines}
            sizes = self._gguf.write(self._destination, planned, produce)
            placed = [(name, tuple(planned[name].shape), sizes[name]) for name in weights]
            self.warnings = self._gguf.warnings
        else:
            contents = save.contents_for(
                self._destination, outlines, config, self._activations, is_final=True
            )
            save.write(self._destination, contents, produce, self._companions())
            placed = [(x.name, x.shape, x.nbytes) for x in contents.placed]
            self.warnings = contents.warnings
        return [Layer(x, shape, weights[x].nbytes, size, kept.get(x)) for x, shape, size in placed]
