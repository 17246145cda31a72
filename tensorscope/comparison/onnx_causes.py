"""Says which attribute, opset or integer division sets an ONNX node apart from the other side."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tensorscope.comparison.matching.pairing import Pairing
from tensorscope.comparison.onnx_counterparts import BEFORE_OPSET, COUNTERPARTS, Wanted
from tensorscope.comparison.op_kinds import computes, family
from tensorscope.comparison.outline import Operation, RunOutline

_SOFTMAXES, _ONE_AXIS_SOFTMAX = ("Softmax", "LogSoftmax", "Hardmax"), 13
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Pow")
_MAX_SHOWN = 10  # items of one attribute
_UNSTATED = {"pads": 0, "output_padding": 0, "strides": 1, "dilations": 1}
_AXES = ("axis", "axes")

Operations = Sequence[Operation]


def onnx_causes(
    pairing: Pairing, ours: Operations, theirs: Operations
) -> Iterator[tuple[str, Operation]]:
    """Each sentence, with the op of the reference that it is about.

    The ops are those of the reference and of the candidate that lead to a row with new error.
    """
    reference, candidate = pairing.reference, pairing.candidate
    if reference.is_onnx and candidate.is_onnx:
        for name in dict.fromkeys(x.name for x in ours):
            for x, y in _in_order(ours, (name,), theirs, (name,)):
                yield from ((text, x) for text in _between_files(pairing, x, y))
        return
    ops, nodes = (theirs, ours) if reference.is_onnx else (ours, theirs)
    against = _ModelAgainstFile(reference if reference.is_onnx else candidate, reference.is_onnx)
    for text, op, node in (*against.divisions(ops, nodes), *against.settings(ops, nodes)):
        yield text, node if reference.is_onnx else op


class _ModelAgainstFile:
    """Each method yields a sentence or two, with the op and the node that they are about."""

    def __init__(self, file: RunOutline, is_reference: bool) -> None:
        self._file = file
        self._model_side, self._file_side = ("reference", "candidate")[:: -1 if is_reference else 1]

    def settings(
        self, ops: Operations, nodes: Operations
    ) -> Iterator[tuple[str, Operation, Operation]]:
        arithmetic = ([family(x.name) for x in side if computes(x)] for side in (ops, nodes))
        is_op_for_op = _ends_alike(*arithmetic)
        for name in dict.fromkeys(map(_plain_name, ops)):
            operators, rules = COUNTERPARTS.get(name, ((), ()))
            if operators and operators[0] in _ARITHMETIC and not is_op_for_op:
                continue  # the node may be a part of what stands for another op
            for op, node in _in_order(ops, (name,), nodes, operators):
                settings = _with_implied(node, self._file.settings(node))
                is_laid_alike = [x.shape for x in op.inputs[:1]] == [
                    x.shape for x in node.inputs[:1]
                ]
                if is_laid_alike and (text := _flat_softmax(node, settings, self._file_side)):
                    yield text, op, node
                for wanted in (x for rule in rules for x in rule(op, settings)):
                    found = settings.get(wanted.name)
                    is_known = found is not None and (is_laid_alike or wanted.name not in _AXES)
                    if is_known and not any(_equal(x, found, node) for x in wanted.accepted):
                        yield self._mismatch(op, wanted, node, settings), op, node

    def divisions(
        self, ops: Operations, nodes: Operations
    ) -> Iterator[tuple[str, Operation, Operation]]:
        """ONNX divides integers as C does. An exporter that knows it mends the quotient."""
        truncating = [x for x in nodes if x.name == "Div" and _gives_integers(x)]
        made = {repr(y.stats[:3]) for x in nodes for y in x.outputs if y.stats}
        for op in (x for x in ops if _plain_name(x) in ("div", "floor_divide", "true_divide")):
            result = op.outputs[0] if op.outputs else None
            node = next(
                (x for x in truncating if result and x.outputs[0].shape == result.shape), None
            )
            if not (node and result and result.stats) or repr(result.stats[:3]) in made:
                continue
            mode = "floor" if "floor" in op.name else op.attributes.get("rounding_mode")
            in_file = f"The {self._file_side}'s `Div` is an integer division, which"
            if mode is None:
                yield (
                    (
                        f"{in_file} drops the fraction that `{op.name}` keeps in the "
                        f"{self._model_side}. Cast an operand to float before dividing."
                    ),
                    op,
                    node,
                )
            elif mode == "floor" and result.stats.min < 0:
                yield (
                    (
                        f"{in_file} rounds toward zero, and `{op.name}` rounds down in the "
                        f"{self._model_side}. They differ on negative numbers: -7 // 2 is -4, and "
                        "`Div` gives -3."
                    ),
                    op,
                    node,
                )

    def _mismatch(
        self, op: Operation, wanted: Wanted, node: Operation, settings: Mapping[str, Any]
    ) -> str:
        key, value, name, accepted = wanted
        found, model, file = settings[name], self._model_side, self._file_side
        if key == "operand":
            return (
                f"`{op.name}` takes {_text(value)} in the {model}, and `{node.name}` the constant "
                f"{_text(found)} in the {file}."
            )
        since = BEFORE_OPSET.get((node.name, name), (0,))[0]
        ours = f"`{op.name}` has `{key}={_text(value)}` in the {model}"
        has, needs = f"`{name}={_text(found)}`", f"`{name}={_text(accepted[0])}`"
        if settings["opset"] < since:
            subject = f"{ours}, which" if key else f"`{op.name}`"
            return (
                f"{subject} needs {needs}. The {file} has opset "
                f"{settings['opset']}, whose `{node.name}` always works as {has}. Export with "
                f"opset {since} or later."
            )
        theirs = f"`{node.name}` has {has} in the {file}"
        if not key:
            return f"{theirs}, and the {model}'s `{op.name}` needs {needs}."
        is_another_word = isinstance(accepted[0], str) and value not in accepted
        return f"{ours}, and {theirs}." + f" It needs {needs}." * is_another_word


def _between_files(pairing: Pairing, ours: Operation, theirs: Operation) -> Iterator[str]:
    mine = _with_implied(ours, pairing.reference.settings(ours))
    others = _with_implied(theirs, pairing.candidate.settings(theirs))
    opsets = mine.pop("opset"), others.pop("opset")
    if (opsets[0] < _ONE_AXIS_SOFTMAX) != (opsets[1] < _ONE_AXIS_SOFTMAX):
        for node, settings, opset, side in zip(
            (ours, theirs), (mine, others), opsets, pairing.sides, strict=True
        ):
            if text := _flat_softmax(node, {**settings, "opset": opset}, side):
                yield text
    stated = {*ours.attributes, *theirs.attributes}
    # A constant was rounded if the dtypes differ, and a weight that differs is named as one.
    same_dtypes = [x.dtype for x in ours.outputs] == [x.dtype for x in theirs.outputs]
    for key in sorted(stated | (mine.keys() & others.keys() if same_dtypes else set())):
        both = [_from_start(key, x.get(key), y) for x, y in ((mine, ours), (others, theirs))]
        if key == "to" or _equal(both[0], both[1], ours) or (key not in stated and ours.weights):
            continue
        if None in both and (ours.roundings or theirs.roundings or _goes_without_saying(key, both)):
            continue
        said = [f"`{key}={_text(x[key]) if key in x else '<default>'}`" for x in (mine, others)]
        text = f"`{ours.name}` has {said[0]} in the reference and {said[1]} in the candidate."
        if any(isinstance(x, tuple) and len(x) > _MAX_SHOWN for x in both):  # such as coefficients
            text = f"`{ours.name}` has other `{key}` in the candidate."
        if opsets[0] != opsets[1] and not (key in ours.attributes and key in theirs.attributes):
            text += f" The reference has opset {opsets[0]}, and the candidate opset {opsets[1]}."
        yield text


def _goes_without_saying(key: str, values: Sequence[Any]) -> bool:
    """The standard gives these defaults only in words. One of the values is None."""
    (stated,) = (x for x in values if x is not None)
    return key == "kernel_shape" or (key in _UNSTATED and set(stated) <= {_UNSTATED[key]})


def _flat_softmax(node: Operation, settings: Mapping[str, Any], side: str) -> str:
    if node.name not in _SOFTMAXES or settings["opset"] >= _ONE_AXIS_SOFTMAX or not node.inputs:
        return ""
    shape, axis = node.inputs[0].shape, settings["axis"]
    if math.prod(shape[axis % (len(shape) or 1) + 1 :]) == 1:
        return ""
    return (
        f"The {side} has opset {settings['opset']}, whose `{node.name}` works on all axes from "
        f"`axis={axis}` on as if they were one. From opset {_ONE_AXIS_SOFTMAX} on it works on that "
        "axis alone."
    )


def _in_order(
    ops: Operations, names: Sequence[str], nodes: Operations, operators: Sequence[str]
) -> Iterator[tuple[Operation, Operation]]:
    """Nothing unless both sides have equally many."""
    mine = [x for x in ops if x.name in names or _plain_name(x) in names]
    others = [x for x in nodes if x.name in operators]
    if len(mine) == len(others):
        yield from zip(mine, others, strict=True)


def _ends_alike(ours: Sequence[str], theirs: Sequence[str]) -> bool:
    """The model may first have computed a number that the file has as a constant."""
    return len(theirs) <= len(ours) and ours[len(ours) - len(theirs) :] == theirs


def _with_implied(node: Operation, settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: x for (op, key), (_, x) in BEFORE_OPSET.items() if op == node.name} | {**settings}


def _plain_name(op: Operation) -> str:
    return re.sub(r"([123]d)?_?$", "", op.name)


def _gives_integers(node: Operation) -> bool:
    return bool(node.outputs) and not node.outputs[0].dtype.is_floating_point


def _from_start(key: str, value: Any, node: Operation) -> Any:
    rank = len(node.inputs[0].shape) if node.inputs else 0
    return value % rank if key == "axis" and rank and isinstance(value, int) else value


def _equal(ours: Any, theirs: Any, node: Operation) -> bool:
    """A file has its numbers in float32, or in the lower precision of the node."""
    if isinstance(ours, tuple) and isinstance(theirs, tuple):
        return len(ours) == len(theirs) and all(
            _equal(x, y, node) for x, y in zip(ours, theirs, strict=True)
        )
    if isinstance(ours, int | float) and isinstance(theirs, int | float):
        is_coarse = any(x.dtype.is_floating_point and x.dtype.itemsize < 4 for x in node.outputs)
        return math.isclose(ours, theirs, rel_tol=1e-2 if is_coarse else 1e-6) or repr(
            ours
        ) == repr(theirs)
    return bool(ours == theirs)


def _text(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_text, value))}{',' * (len(value) == 1)})"
    return f"{value:.6g}" if isinstance(value, float) else repr(value)
