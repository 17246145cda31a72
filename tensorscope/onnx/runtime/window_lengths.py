"""How long a file's inputs must be for each convolution, pool and transform to have an output."""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import repeat

import onnx_ir as ir

from tensorscope.onnx.graph_walk import constant, subgraphs
from tensorscope.onnx.hierarchy.structure import shape_of
from tensorscope.onnx.reader.weights import to_numpy

_KERNELS = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3, "FusedConv": 1}  # by their input
_POOLS = ("MaxPool", "AveragePool", "LpPool")
_MOVES_AXES = ("Transpose", "Reshape")

_Need = tuple[int, ...]  # a length for each spatial axis, or one for all
_Needs = defaultdict[ir.Value, _Need]


def least_lengths(model: ir.Model) -> dict[str, int]:
    """For each input, a length that is enough on any of its free axes. It reads no weight.

    A Pad node's zeros and an upsampling are not counted, so less may do.
    """
    needs: _Needs = defaultdict(lambda: (1,))
    _walk_back(model.graph, model, needs)
    return {value.name or "": max(needs[value]) for value in model.graph.inputs}


def _walk_back(graph: ir.Graph, model: ir.Model, needs: _Needs) -> None:
    for node in reversed(graph):
        if node.op_type in ("Shape", "Size"):
            continue
        after = _longest(*(needs[value] for value in node.outputs))
        bodies = [body for _, body in subgraphs(node)]
        if function := model.functions.get(node.op_identifier()):
            bodies.append(function.graph)
        before = tuple(_through_window(node, after)) or after
        for body in bodies:
            inner: _Needs = defaultdict(lambda: (1,)) if function else needs
            inner.update({value: _longest(after, inner[value]) for value in body.outputs})
            _walk_back(body, model, inner)
            before = _longest(before, *(inner[value] for value in body.inputs))
        for value in filter(None, node.inputs):
            shape = shape_of(value.shape)
            if shape is None or not all(isinstance(size, int) for size in shape):
                needs[value] = _longest(needs[value], before)


def _longest(*needs: _Need) -> _Need:
    rank = max(map(len, needs), default=1)
    return tuple(map(max, zip((1,) * rank, *(_per_axis(x, rank) for x in needs), strict=True)))


def _per_axis(need: _Need, rank: int) -> _Need:
    return need if len(need) == rank else (max(need),) * rank


def _through_window(node: ir.Node, after: _Need) -> Iterator[int]:
    """What the node needs, to give `after`. Nothing, if that is the same."""
    inputs = [*node.inputs, None, None, None, None]
    if node.op_type in _MOVES_AXES:
        yield max(after)
    elif node.op_type == "STFT":
        frame = _integers(inputs[3]) or _sizes(inputs[2])
        yield (max(after) - 1) * max(_integers(inputs[1]), default=1) + max(frame, default=1)
    elif node.op_type == "Pad" and _attribute(node, "mode") == "reflect":
        yield max([*after, *(x + 1 for x in _ints(node, "pads") or _integers(inputs[1]))])
    elif node.op_type in ("Slice", "Resize"):
        yield from _before_shrinking(node.op_type, inputs, after)
    elif node.op_type in (*_KERNELS, *_POOLS):
        kernel = _ints(node, "kernel_shape") or _sizes(inputs[_KERNELS.get(node.op_type, 1)])[2:]
        rank, pads = len(kernel), _ints(node, "pads")
        strides, gaps = (_ints(node, name) or [1] * rank for name in ("strides", "dilations"))
        sizes = (shape_of(inputs[0].shape) or ())[2:] if inputs[0] else ()
        is_same = str(_attribute(node, "auto_pad")).startswith("SAME")
        axes = zip(_per_axis(after, rank), kernel, strides, gaps, strict=False)
        for axis, (length, taps, stride, gap) in enumerate(axes):
            span = 1 if is_same else (taps - 1) * gap + 1 - sum(pads[axis::rank])
            is_fixed = axis < len(sizes) and isinstance(sizes[axis], int)
            yield 1 if is_fixed else max((length - 1) * stride + span, 1)


def _before_shrinking(op_type: str, inputs: list[ir.Value | None], after: _Need) -> list[int]:
    """Only for a tensor with known channels: elsewhere the axis that shrinks may be no length."""
    shape = (shape_of(inputs[0].shape) if inputs[0] else None) or ()
    if len(shape) < 3 or not isinstance(shape[1], int):
        return []
    lengths = [1, 1, *_per_axis(after, len(shape) - 2)]
    before = dict(enumerate(lengths))
    if op_type == "Resize":
        scales = zip(lengths, _numbers(inputs[2]), strict=False)
        before |= {i: math.ceil(x / max(y, 2**-10)) for i, (x, y) in enumerate(scales) if 0 < y < 1}
    else:
        starts, ends, axes, steps = map(_integers, inputs[1:5])
        for start, end, axis, step in zip(starts, ends, axes, steps or repeat(1), strict=False):
            taken = (lengths[axis % len(shape)] - 1) * abs(step) + 1
            before[axis % len(shape)] = taken + (
                start - min(end, 0) if step > 0 and start >= 0 else 0
            )
    return [1 if isinstance(shape[axis], int) else before[axis] for axis in range(2, len(shape))]


def _attribute(node: ir.Node, name: str) -> object:
    attribute = node.attributes.get(name)
    return None if attribute is None else attribute.value


def _ints(node: ir.Node, name: str) -> list[int]:
    """Empty too for a malformed attribute, which is for a run to report."""
    given = _attribute(node, name)
    return [x for x in given if isinstance(x, int)] if isinstance(given, tuple | list) else []


def _sizes(value: ir.Value | None) -> list[int]:
    shape = shape_of(value.shape) if value else None
    return [size if isinstance(size, int) else 1 for size in shape or ()]


def _numbers(value: ir.Value | None) -> list[float]:
    tensor = constant(value) if value else None
    if tensor is None or isinstance(tensor, ir.ExternalTensor):
        return []
    return [x for x in to_numpy(tensor).ravel().tolist() if isinstance(x, int | float)]


def _integers(value: ir.Value | None) -> list[int]:
    return [number for number in _numbers(value) if isinstance(number, int)]
