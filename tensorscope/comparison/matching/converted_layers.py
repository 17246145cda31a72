"""Pairs the layers of a model with those of its quantised, half-precision or fused copy.

Their values are too far apart to go by, and the tool that made the copy may have reordered the
nodes and dropped their module paths. But it keeps the names of a file's values, and the signs of
the weights.
"""

import functools
from collections.abc import Iterator, Mapping

import torch

from tensorscope.comparison.matching.similarity import could_pair
from tensorscope.comparison.metrics.distance import on_cpu
from tensorscope.comparison.op_kinds import computes, family, only_moves
from tensorscope.comparison.outline import Activation, Operation, RunOutline, UsedWeight

_NAMESAKES = 0.6  # the share of ops that keep their name if one file was made from the other
_SAMPLE = 1024  # elements of a weight
_SURE = 4.0  # standard deviations by which two weights' signs agree more than by chance
_LAYERS = ("linear", "matmul", "conv", "convtranspose", "embedding", "gather")

Sides = tuple[list[Activation], list[Activation]]


class ConvertedLayers:
    """The ops that surely give the same tensor. There are none unless a side is such a copy.

    Attributes:
        partners: For an op of the reference, that of the candidate.
    """

    def __init__(
        self, reference: RunOutline, candidate: RunOutline, folded: Mapping[Operation, Operation]
    ) -> None:
        self.partners: dict[Operation, Operation] = {}
        self._other: dict[Operation, Operation | None] = {}  # None inside a layer of several ops
        self._folded = folded
        runs = reference, candidate
        ours, theirs = ([x for x in run.operations if _gives_floats(x)] for run in runs)
        dtypes = [{x.outputs[0].dtype for x in side} for side in (ours, theirs)]
        is_cast = dtypes[0] != dtypes[1] and (reference.is_onnx or candidate.is_onnx)
        is_rounded = is_cast or reference.is_quantised or candidate.is_quantised
        is_fused = any(x.node.metadata.get("domain") == "com.microsoft" for x in (*ours, *theirs))
        if (is_rounded or is_fused) and not self._link_by_names(ours, theirs):
            layers = self._link_by_weights(ours, theirs)
            self._link_upstream([*map(_operands, layers), *_results(reference, candidate)])

    def contradicts(self, ours: Activation, theirs: Activation) -> bool:
        """Whether one of the two is known to stand for some other tensor."""
        if not self._other:
            return False
        mine, other = _origin(ours).producer, _origin(theirs).producer
        ends = ((mine, other), (other, mine))
        return any(x in self._other and (y is None or self._other[x] is not y) for x, y in ends)

    def _link(self, ours: Operation, theirs: Operation) -> bool:
        is_free = ours not in self._other and theirs not in self._other
        ran = bool(ours.outputs and theirs.outputs)
        if is_new := is_free and ran and could_pair(ours.outputs[0], theirs.outputs[0]):
            self.partners[ours] = self._other[ours] = theirs
            self._other[theirs] = ours
        return is_new

    def _link_by_names(self, ours: list[Operation], theirs: list[Operation]) -> bool:
        named = {name: x for x in ours if x not in self._folded for name in _names(x)}
        found = {
            x: y
            for y in theirs
            for name in _names(y)
            if (x := named.get(name)) and x.outputs[0].shape == y.outputs[0].shape
        }
        if not found or len(found) < _NAMESAKES * min(len(ours), len(theirs)):
            return False
        for x, y in found.items():
            self._link(x, y)
        return True

    def _link_by_weights(
        self, ours: list[Operation], theirs: list[Operation]
    ) -> list[tuple[Operation, Operation]]:
        groups: dict[tuple[int, ...], tuple[list[Operation], list[Operation]]] = {}
        for side, operations in enumerate((ours, theirs)):
            for x in operations:
                if family(x.name) in _LAYERS and x.weights and _is_matrix(x.weights[0]):
                    key = x.outputs[0].numel, *sorted(x.weights[0].shape)
                    groups.setdefault(key, ([], []))[side].append(x)
        layers = [pair for group in groups.values() for pair in _alike(*group)]
        for x, y in layers:
            ends = self._end(x, y), self._end(y, x)
            if self._link(*ends):
                self._other |= {z: None for z in (x, y) if z not in ends}
        return layers

    def _link_upstream(self, pending: list[Sides]) -> None:
        """From tensors that are the same on both sides. The same op reads the same tensors."""
        while pending:
            for mine, other in zip(*(map(_origin, x) for x in pending.pop(0)), strict=False):
                x, y = mine.producer, other.producer
                if not (x and y and x.outputs[0] is mine and y.outputs[0] is other):
                    continue
                operands = _operands((x, y))
                is_alike = family(x.name) == family(y.name) and len(operands[0]) == len(operands[1])
                if self._link(x, y) and is_alike:
                    pending.append(operands)

    def _end(self, layer: Operation, other: Operation) -> Operation:
        """The op that finishes what the other side does in one: its batch norm, or its bias."""
        readers = layer.outputs[0].consumers
        if len(layer.weights) < len(other.weights) and len(readers) == 1:
            add, inputs = readers[0], readers[0].inputs
            adds_stored = add.weights or any(x.producer and not x.producer.inputs for x in inputs)
            if family(add.name) == "add" and adds_stored and add.outputs:
                return add
        return self._folded.get(layer, layer)


def _gives_floats(operation: Operation) -> bool:
    return computes(operation) and operation.outputs[0].stats is not None


def _is_matrix(weight: UsedWeight) -> bool:
    return len(weight.shape) > 1 and weight.stats is not None


def _operands(operations: tuple[Operation, Operation]) -> Sides:
    ours, theirs = ([y for y in x.inputs if y.dtype.is_floating_point] for x in operations)
    return ours, theirs


def _results(reference: RunOutline, candidate: RunOutline) -> Iterator[Sides]:
    """The outputs that their shapes tell apart."""
    outputs = [run.root.outputs.values() for run in (reference, candidate)]
    for shape in dict.fromkeys(x.shape for x in outputs[0]):
        ours, theirs = ([x for x in side if x.shape == shape] for side in outputs)
        if len(ours) == len(theirs) == 1:
            yield ours, theirs


def _origin(activation: Activation) -> Activation:
    """The tensor that it is a view or a cast of."""
    while (x := activation.producer) and x.inputs and only_moves(x):
        activation = x.inputs[0]
    return activation


def _names(operation: Operation) -> list[str]:
    """A converter leaves the name of a value to the cast that it puts after it."""
    result = operation.outputs[0]
    casts = [x for x in result.consumers if x.name == "Cast" and len(result.consumers) == 1]
    own = [x.name for x in operation.node.outputs[:1]]
    return [*(y.name for x in casts for y in x.outputs), *own, result.name] if result.name else []


def _alike(ours: list[Operation], theirs: list[Operation]) -> Iterator[tuple[Operation, Operation]]:
    """Of layers with weights of one shape. Those that rounding has ruined are left to the last."""
    signs = functools.cache(_signs)
    scored = [
        (-_agreement(signs(x.weights[0]), signs(y.weights[0])), x.index, y.index, x, y)
        for x in ours
        for y in theirs
    ]
    mine, others = dict.fromkeys(ours), dict.fromkeys(theirs)
    for score, _, _, x, y in sorted(scored):
        if -score >= _SURE and x in mine and y in others:
            del mine[x], others[y]
            yield x, y
    if len(mine) == len(others):
        yield from zip(mine, others, strict=True)


def _signs(weight: UsedWeight) -> torch.Tensor:
    """A row of samples for each way round that a matrix may be stored."""
    whole = on_cpu(weight.read())
    ways = [x for x in (whole, whole.T) if len(x) <= len(x.T)] if whole.ndim == 2 else [whole]
    places = torch.linspace(0, whole.numel() - 1, min(_SAMPLE, whole.numel()), dtype=torch.float64)
    return torch.stack([x.take(places.long()).sign().float() for x in ways])


def _agreement(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    products = ours[0] * theirs
    return float((products.sum(1) / products.abs().sum(1).clamp(min=1).sqrt()).max())
