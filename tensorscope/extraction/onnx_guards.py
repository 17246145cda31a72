"""Makes an exported function fail, in any runtime, for an input on which a guard does not hold.

ONNX has no assertion. But a Reshape of one element to two has to raise, with the node's name.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import onnx_ir as ir
import torch
from torch import nn

from tensorscope.extraction.bodies import CONDITIONS
from tensorscope.torch_compat.nesting import main_tensors


@contextmanager
def returning_conditions(body: nn.Module) -> Iterator[list[tuple[torch.Tensor, str]]]:
    """In this block, an export of the body has a further output for each guard that it yields."""
    found: list[tuple[torch.Tensor, str]] = []

    def extended(module: nn.Module, args: Any, output: Any) -> Any:
        return (*main_tensors(output), *(x for x, _ in found)) if found else None

    token = CONDITIONS.set(found)
    try:
        with body.register_forward_hook(extended):
            yield found
    finally:
        CONDITIONS.reset(token)


def require_conditions(graph: ir.Graph, lines: Sequence[str]) -> None:
    """Turn the last outputs, one for each of these lines, into checks that the others wait for."""

    def add(op: str, *inputs: ir.Value, name: str | None = None, **attributes: Any) -> ir.Value:
        graph.append(node := ir.node(op, inputs, attributes, name=name))
        node.outputs[0].name = f"guards/{op}_{len(graph)}"
        return node.outputs[0]

    if not lines:
        return
    conditions = [graph.outputs.pop() for _ in lines][::-1]
    one, two = (add("Constant", value_ints=[x]) for x in (1, 2))
    passed = one
    for number, (condition, line) in enumerate(zip(conditions, lines, strict=True)):
        name = f"Guard {number}: Python would read another value at {line} than in the traced run"
        passed = add("Reshape", passed, add("Where", condition, one, two), name=name)
    for index, value in enumerate(graph.outputs):
        checked = add("Reshape", value, add("Mul", add("Shape", value), passed))
        graph.outputs[index], checked.type, checked.shape = checked, value.type, value.shape
