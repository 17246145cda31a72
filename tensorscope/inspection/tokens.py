"""The token that some elements of a tensor stand at, by following them back to its embedding."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tensorscope.checks.lineage.tracked import shape_of
from tensorscope.inspection.boxes import MOVING, PRODUCTS, Indices, OperandBoxes, ravel, sources
from tensorscope.inspection.reading import Reader
from tensorscope.inspection.token_lookups import token_lookups
from tensorscope.record.op_traits import CASTS, ELEMENTWISE, FUSED, SCATTERS
from tensorscope.record.steps import Record, Value
from tensorscope.torch_compat.internals import unobserved
from tensorscope.torch_compat.nesting import main_tensors

NONE = -1  # for a place, or for an id

Edge = tuple[Value, Value]  # from a step's output to one of its operands


class TokenPaths:
    """The ways by which a run's values come from its tokens. It needs only the record."""

    def __init__(self, record: Record) -> None:
        self.record, self.lookups = record, token_lookups(record)
        self._distances = dict.fromkeys(self.lookups, 0)
        for step in record.steps[min(self.lookups, default=len(record.steps)) :]:
            nearest = min(map(self.distance, step.operands), default=math.inf)
            if nearest < math.inf:
                self._distances.setdefault(step.index, int(nearest) + 1)

    def distance(self, value: Value) -> float:
        """The fewest steps to it from a token's embedding; inf if there is no way."""
        if value.before is not None and value.replaced_at:
            return self.distance(value.before)
        if (step := self.record.producer(value)) is None:
            return math.inf
        is_index = value.dtype is torch.int64 and step.op not in CASTS  # a cast is of a product
        if is_index or value.dtype is torch.bool:
            return math.inf
        return self._distances.get(step.index, math.inf)

    def readers(self, values: Iterable[Value]) -> dict[int, Reader]:
        """What a replay must read for these values: the ids, and the indices that moved them."""
        pending, seen, found = list(values), set(), []
        while pending:
            if (value := pending.pop()) in seen or self.distance(value) == math.inf:
                continue
            seen.add(value)
            pending += filter(None, [value.before])
            if (step := self.record.producer(value)) is not None:
                pending += [] if step.index in self.lookups else step.operands
                has_indices = step.op in MOVING and not all(x.can_be_nan for x in step.operands)
                found += [step.index] * (has_indices or step.index in self.lookups)
        return dict.fromkeys(found, _indices)


class Tokens:
    """Gives the tokens of the values for which `paths.readers` has been read.

    A place is one element of the ids of one lookup. It tells two uses of a token apart.
    """

    def __init__(self, paths: TokenPaths, read: Mapping[int, Any]) -> None:
        self._paths, self._read = paths, read
        self._starts: dict[int, int] = {}
        ids: list[int] = []
        for index in sorted(paths.lookups & read.keys()):
            self._starts[index] = len(ids)
            ids += read[index][-1].flatten().tolist()
        self._ids = np.array([*ids, NONE])

    def ids(self, places: Indices) -> Indices:
        """The id at each place."""
        return self._ids[places]

    def places(
        self,
        value: Value,
        boxes: Indices,
        axis: int,
        positions: Sequence[int],
        barred: Edge | None = None,
    ) -> Indices:
        """For each box, and each position along an axis, the place that all its elements are of.

        An axis along which the place does not change, as along features, has none.
        """
        count, length = boxes.shape[1], len(positions)
        boxes = boxes.repeat(length, 1)
        boxes[..., axis] = np.tile(positions, count)
        with unobserved():
            return self._search(value, boxes, length, barred).reshape(count, length)

    def _search(self, start: Value, boxes: Indices, length: int, barred: Edge | None) -> Indices:
        places = np.full(boxes.shape[1], NONE)
        pending, seen = [(start, boxes, np.arange(len(places)))], set()
        while pending:
            value, boxes, numbers = pending.pop()
            is_open = places[numbers] == NONE
            if value.step in self._starts and not value.replaced_at:
                boxes = boxes[..., :-1]
            is_open &= _varies(boxes, numbers // length)
            boxes, numbers = boxes[:, is_open], numbers[is_open]
            key = value, hash(boxes.tobytes()), hash(numbers.tobytes())
            if not len(numbers) or key in seen:
                continue
            seen.add(key)
            if boxes.shape[2] < len(shape_of(value)):
                is_one = (boxes[0] == boxes[1]).all(1)
                flat = ravel(boxes[0], shape_of(value)[:-1])
                places[numbers] = np.where(is_one, self._starts[value.step or 0] + flat, NONE)
            else:
                earlier = [x for x in self._before(value, boxes) if (value, x.value) != barred]
                pending += [(x.value, x.boxes, numbers[x.kept]) for x in reversed(earlier)]
        return places

    def _before(self, value: Value, boxes: Indices) -> Iterator[OperandBoxes]:
        """The nearest way first: a residual stream leads, and what is shifted into it follows."""
        step, distance = self._paths.record.producer(value), self._paths.distance
        if value.replaced_at or step is None or value not in step.outputs:
            stays = value.replaced_at or (step is not None and step.op in ELEMENTWISE)
            if stays and value.before is not None and value.before.shape == value.shape:
                yield OperandBoxes(value.before, boxes)
        elif step.op == "to_padded_tensor":
            source = before_packing(step.operands[0], self._paths.record)
            yield from [OperandBoxes(source, boxes)] * (source.shape == value.shape)
        elif step.op in SCATTERS and all(distance(x) == math.inf for x in step.operands[1:]):
            yield OperandBoxes(
                step.operands[0], boxes
            )  # as a placeholder stands for an image's patch
        else:
            found = sources(step, value, boxes, self._read.get(step.index, ()))
            if step.op not in PRODUCTS:
                found.sort(key=lambda x: distance(x.value))
            yield from (x for x in found if distance(x.value) < math.inf and x.value.numel)


def before_packing(value: Value, record: Record) -> Value:
    """`nn.TransformerEncoder` packs a padded batch, and its layers keep each position."""
    while value.shape is None and (step := record.producer(value)) is not None:
        if step.op not in FUSED and step.op != "_nested_tensor_from_mask":
            break
        value = step.operands[0]
    return value


def _varies(boxes: Indices, rows: Indices) -> Any:
    """Whether each box is alone in its row, or some other there differs from it."""
    is_next = rows[1:] == rows[:-1]
    differs = (boxes[:, 1:] != boxes[:, :-1]).any((0, 2))
    return np.isin(rows, rows[1:][is_next & differs]) | ~np.isin(rows, rows[1:][is_next])


def _indices(*args: Any, **kwargs: Any) -> list[torch.Tensor]:
    given = main_tensors((args, kwargs))
    return [x.to("cpu", copy=True) for x in given if not (x.is_floating_point() or x.is_complex())]
