"""A graph's steps, on whole arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from fewbits.backends.reference import kernel, numbers
from fewbits.backends.reference.numbers import Values
from fewbits.formats.dtypes import BOOL, FLOAT32, FLOAT64, DType, Format, Integer
from fewbits.formats.layout import Shape
from fewbits.formats.rounding import Rounding, for_store
from fewbits.plan.blocks import Slots
from fewbits.plan.calls import Evaluate
from fewbits.plan.graph import Graph, Step, identity


def _values(array: Values, dtype: DType) -> Values:
    return array if dtype in (FLOAT32, FLOAT64) else numbers.values_of(array, dtype)


def _widened(values: Values) -> Values:
    """Floats as float64 and booleans as bytes, which is how `numbers` takes them."""
    wide = {"f": float, "b": np.uint8}.get(values.dtype.kind, values.dtype)
    return np.atleast_1d(values.astype(wide))


def _narrow(values: Values, dtype: DType, rounding: Rounding) -> Values:
    if values.dtype.name == dtype.name and (dtype == BOOL or rounding.saturation == "none"):
        return values
    return numbers.narrow(_widened(values), dtype, rounding, values)


class Evaluation:
    """The values of all steps. With `precise`, functions keep float64's precision."""

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Values],
        scalars: Sequence[float] = (),
        shape: Shape = (),
        axes: Shape = (),
        precise: bool = False,
    ) -> None:
        self.inputs, self.scalars, self.shape, self.axes = inputs, scalars, shape, axes
        self.precise, self.lost = precise, False
        self.values: list[Values] = []
        for step in graph.steps:
            value = np.asarray(self._value(step, *(self.values[i] for i in step.operands)))
            stays_wide = precise and value.dtype == float and isinstance(step.work, Format)
            self.values.append(value if stays_wide else value.astype(step.work.name))

    def _along_axes(self, flat: Values) -> Values:
        return flat.reshape([n if i in self.axes else 1 for i, n in enumerate(self.shape)])

    def _value(self, step: Step, *operands: Values) -> Values | float:
        count = math.prod(self.shape[axis] for axis in self.axes)
        match step.kind:
            case "input":
                return _values(self.inputs[step.detail[0]], step.detail[1])
            case "scalar":
                return self.scalars[int(step.detail)]
            case "constant":
                return np.array(step.detail, np.uint64).view(step.work.name)
            case "index":
                return self._along_axes(np.arange(count))
            case "count":
                return count
            case "convert":
                return operands[0].astype(step.work.name)
            case "round":
                dtype, rounding = step.detail
                if isinstance(dtype, Integer):
                    return self.narrowed(operands[0], dtype, rounding)
                self.lost |= numbers.loses_nan(values := _widened(operands[0]), dtype)
                return numbers.round_to(values, dtype, rounding, values).reshape(operands[0].shape)
            case "apply":
                return self._apply(step, operands)
        whole = np.broadcast_to(operands[0], self.shape).astype(step.work.name)
        if step.kind == "reduce":
            reduce, initial = getattr(np, step.detail), identity(step.detail, step.work)
            return np.asarray(reduce(whole, self.axes, keepdims=True, initial=initial))
        last = range(-len(self.axes), 0)
        moved = np.moveaxis(whole, self.axes, last)
        sums = moved.reshape(*moved.shape[: whole.ndim - len(self.axes)], count).cumsum(-1)
        return np.moveaxis(sums.reshape(moved.shape), last, self.axes)

    def _apply(self, step: Step, operands: Sequence[Values]) -> Values:
        wide = self.precise or step.detail.precision != "exact"
        arguments = (x.astype(float) if wide and x.dtype.kind == "f" else x for x in operands)
        result = np.asarray(step.detail.reference(*arguments))
        if self.precise and operands[0].dtype == np.float32:
            # Poles are all near zero. Further out, infinity is only float64's overflow.
            far = np.isfinite(operands[0]) & (abs(operands[0]) > 1)
            return np.where(far & np.isinf(result), np.sign(result) * FLOAT64.max, result)
        return result

    def narrowed(self, values: Values, dtype: DType, rounding: Rounding) -> Values:
        self.lost |= numbers.loses_nan(values, dtype)
        return _narrow(values, dtype, rounding).reshape(values.shape)


def evaluate(call: Evaluate, slots: Slots) -> bool:
    arrays = [slots[name].numpy() for name in call.slots[: len(call.inputs)]]
    scalars = [slots[name] for name in call.slots[len(call.array_slots) :]]
    graph = call.graph
    run = Evaluation(graph, arrays, scalars, call.shape, call.axes, graph.is_lone_function)
    results = [run.narrowed(run.values[o.step], o.dtype, for_store(o.dtype)) for o in graph.outputs]
    for result, name, spec in zip(results, call.writes, call.outputs, strict=True):
        # A reduction is repeated along any axis that only other results have.
        lengths = spec.shape[len(spec.shape) - result.ndim :]
        slots[name].numpy(spec)[...] = result[tuple(map(slice, lengths))]
    return run.lost


KERNEL = kernel(evaluate)
