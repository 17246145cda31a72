"""Chooses whom to ask for the device on which a new tensor is made."""

import re
from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from tensorscope.onnx.convert.node_code import Unit
from tensorscope.onnx.convert.patterns.sizes import Sizes
from tensorscope.onnx.hierarchy.scopes import Calls
from tensorscope.onnx.lowering.program import Program, rewritten, substituted
from tensorscope.onnx.lowering.symbols import Value

_DEVICE = re.compile(r"\0(\d+)\0\.device\b")


def spare_sizes(program: Program, anchor: Value) -> Program:
    """Ask the anchor, so that no tensor of sizes is made only to tell its device."""

    def device(match: re.Match[str]) -> str:
        return f"{anchor}.device" if isinstance(program.values[int(match[1])], Sizes) else match[0]

    return replace(program, body=rewritten(program.body, lambda text: _DEVICE.sub(device, text)))


def spare_anchor(units: Sequence[Unit], inputs: Sequence[Value], anchor: Value) -> None:
    """Ask a tensor that the call is given anyway. The anchor stays where there is none."""
    made = {value: (index, unit.scope) for index, unit in enumerate(units) for value in unit.writes}
    given: dict[Calls, Value | None] = {(): next(filter(_is_tensor, inputs), None)}
    for unit in units:
        for value in filter(_is_tensor, unit.reads):
            _, scope = made.get(value, (0, ()))
            for depth in range(1, len(unit.scope) + 1):
                if scope[:depth] != unit.scope[:depth]:
                    given.setdefault(unit.scope[:depth], value)
    for index, unit in enumerate(units):
        tensor = given.get(unit.scope)
        if anchor in unit.attributes and tensor and made.get(tensor, (-1,))[0] < index:
            unit.body = substituted(unit.body, {anchor: tensor})
            unit.attributes.remove(anchor)
            unit.reads = list(dict.fromkeys([*unit.reads, tensor]))


def _is_tensor(value: Value) -> bool:
    return isinstance(value.type, ir.TensorType)
