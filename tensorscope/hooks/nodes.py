"""The nodes of an ONNX file, as the code that was generated from it tells a tracer about them."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from tensorscope.torch_compat.patches import running


class MadeOfNodes(nn.Module):
    """A model whose nodes are known before it runs."""

    node_points: Sequence[str] = ()  # each as `path:name`


def node_points(root: nn.Module | None) -> Sequence[str]:
    return root.node_points if isinstance(root, MadeOfNodes) else ()


def at_node(name: str, side: str, values: tuple[Any, ...]) -> tuple[Any, ...]:
    """A node's inputs or outputs pass through here, and an observer may replace them."""
    tracer = running.tracer
    if tracer is None or tracer.paused:
        return values
    if len(values) == 1:
        return (tracer.at_node(name, side, values[0]),)
    return tuple(tracer.at_node(name, side, values))
