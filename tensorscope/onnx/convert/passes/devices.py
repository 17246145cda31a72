"""Chooses the tensor whose device a new tensor gets."""

import re
from dataclasses import replace

import onnx_ir as ir

from tensorscope.onnx.convert.conversion import Conversion
from tensorscope.onnx.convert.patterns.sizes import SizeTensor
from tensorscope.onnx.hierarchy.scopes import Calls
from tensorscope.onnx.lowering.program import rewritten, substituted
from tensorscope.onnx.lowering.symbols import Symbol

_DEVICE = re.compile(r"\0(\d+)\0\.device\b")


def take_device_from_anchor(conversion: Conversion) -> None:
    """Use the anchor, so that no tensor of sizes is made only to tell its device."""
    program, anchor = conversion.program, conversion.anchor

    def device(match: re.Match[str]) -> str:
        return (
            f"{anchor}.device"
            if isinstance(program.values[int(match[1])], SizeTensor)
            else match[0]
        )

    body = rewritten(program.body, lambda text: _DEVICE.sub(device, text))
    conversion.program = replace(program, body=body)


def take_device_from_inputs(conversion: Conversion) -> None:
    """Use a tensor that the call is given anyway. The anchor stays where there is none."""
    nodes, inputs, anchor = conversion.nodes, conversion.program.inputs.values(), conversion.anchor
    made = {value: (index, node.scope) for index, node in enumerate(nodes) for value in node.writes}
    given: dict[Calls, Symbol | None] = {(): next(filter(_is_tensor, inputs), None)}
    for node in nodes:
        for value in filter(_is_tensor, node.reads):
            _, scope = made.get(value, (0, ()))
            for depth in range(1, len(node.scope) + 1):
                if scope[:depth] != node.scope[:depth]:
                    given.setdefault(node.scope[:depth], value)
    for index, node in enumerate(nodes):
        tensor = given.get(node.scope)
        if anchor in node.attributes and tensor and made.get(tensor, (-1,))[0] < index:
            node.body = substituted(node.body, {anchor: tensor})
            node.attributes.remove(anchor)
            node.reads = list(dict.fromkeys([*node.reads, tensor]))


def _is_tensor(value: Symbol) -> bool:
    return isinstance(value.type, ir.TensorType)
