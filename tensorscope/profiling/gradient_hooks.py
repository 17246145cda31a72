"""Keeps a backward pass from the user's hooks and `.grad`, on leaves and in an earlier graph."""

import gc
from collections.abc import Collection, Iterable

import torch

from tensorscope.torch_compat.internals import node_hooks, node_of, tensor_hooks
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.tracing.nodes import Node

_MARK = "tensorscope.held"


class GradientHooks:
    """Sets the user's gradient hooks and `.grad` aside for a pass.

    An optimizer may step in a hook, and `retain_grad` would add up every pass's gradient.
    """

    def __init__(self) -> None:
        self._unheld: set[torch.Tensor] = set()
        self._inner: list[torch.Tensor] | None = None

    def survey(self, parameters: Iterable[torch.Tensor]) -> None:
        """Call it between passes. A node that nobody holds is made anew, and so has no hooks.
        To look for them slows a node, which would show in the time of many small ops."""
        with torch.inference_mode(False):
            self._unheld = {x for x in parameters if _is_plain_leaf(x) and not _is_held(x)}

    def set_aside(
        self, leaves: Collection[torch.Tensor], nodes: Collection[Node], undo: UndoStack
    ) -> None:
        """Until `undo` closes. The nodes are those from before the call."""
        if nodes and self._inner is None:  # a node does not know its tensors
            tensors = (x for x in gc.get_objects() if issubclass(type(x), torch.Tensor))
            self._inner = [x for x in tensors if node_of(x) in nodes]
        inner = self._inner or []
        for tensor in (*leaves, *(x for x in inner if x.retains_grad)):
            undo.callback(setattr, tensor, "grad", tensor.grad)
            tensor.grad = None
        held = (_accumulator(x) for x in leaves if x not in self._unheld and _is_plain_leaf(x))
        for found in (*map(tensor_hooks, (*leaves, *inner)), *map(node_hooks, (*held, *nodes))):
            for hooks in filter(None, found):
                undo.callback(hooks.update, dict(hooks))
                hooks.clear()


def _is_plain_leaf(x: torch.Tensor) -> bool:
    return x.is_leaf and x.requires_grad and x.layout is torch.strided and not x.is_nested


def _accumulator(leaf: torch.Tensor) -> Node:
    return torch.autograd.graph.get_gradient_edge(leaf).node


def _is_held(leaf: torch.Tensor) -> bool:
    _accumulator(leaf).metadata[_MARK] = True
    return bool(_accumulator(leaf).metadata.pop(_MARK, False))
