"""A backward pass as in training, which frees the graph as it goes and leaves no `.grad`."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from tensorscope.errors import UsageError
from tensorscope.record.steps import Record
from tensorscope.torch_compat.internals import autograd_number, tensor_hooks
from tensorscope.torch_compat.nesting import main_tensors
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.tracing.nodes import Node, autograd_graph, is_leaf_node, is_marked, step_finder

Loss = Callable[[Any], torch.Tensor]


def differentiated_outputs(output: Any, loss: Loss | None) -> list[torch.Tensor]:
    """The loss, or else each output that requires gradients and has gone into no scalar one."""
    named = output.get("loss") if isinstance(output, dict) else getattr(output, "loss", None)
    if loss is not None:
        named = loss(output)
        if not isinstance(named, torch.Tensor) or named.numel() != 1:
            got = tuple(named.shape) if isinstance(named, torch.Tensor) else type(named).__name__
            raise UsageError(f"loss(output) must return a tensor with one element; got {got}.")
    tensors = main_tensors(named if isinstance(named, torch.Tensor) else output)
    tensors = [x for x in tensors if x.requires_grad]
    edges = (x.next_functions for x in autograd_graph([x for x in tensors if x.ndim == 0]))
    used = {edge for group in edges for edge in group}
    return [x for x in tensors if (x.grad_fn, x.output_nr) not in used]


def is_reentrant(node: Node) -> bool:
    """Whether it is a checkpoint that runs a backward pass of its own."""
    return bool(node.name() == "CheckpointFunctionBackward")


class Backward:
    """The backward pass of the sum of some outputs, made ready so that `run` does nothing else.

    Args:
        outputs: They all require gradients.
        first_node: The number of the call's first autograd node. Earlier ones are the user's.
        parameters: A reentrant checkpoint reaches leaves that its graph does not show.
        undo: Closing it puts `.grad` back and removes the hooks.
    """

    def __init__(
        self,
        outputs: list[torch.Tensor],
        first_node: int,
        parameters: Iterable[torch.Tensor],
        undo: UndoStack,
    ) -> None:
        self._outputs, self._undo = outputs, undo
        self._seeds = [
            torch.ones_like(x) if x.is_nested else x.new_ones(()).expand(x.shape) for x in outputs
        ]
        nodes = autograd_graph(outputs)
        self._nodes = [x for x in nodes if not is_leaf_node(x)]
        self._leaves = [x.variable for x in nodes if is_leaf_node(x)]
        self._keeps_graph = any(
            autograd_number(x) < first_node and not is_marked(x) for x in self._nodes
        )
        self._is_reentrant = any(map(is_reentrant, self._nodes))
        hidden = (x for x in parameters if x.is_leaf and x.requires_grad)
        self._accumulating = list(dict.fromkeys([*self._leaves, *hidden]))
        for leaf in self._accumulating:
            undo.callback(setattr, leaf, "grad", leaf.grad)
            leaf.grad = None
            for hooks in tensor_hooks(leaf):  # an optimizer may step in one
                undo.callback(hooks.update, dict(hooks))
                hooks.clear()

    def before_each_node(self, record: Record, callback: Callable[[int | None], object]) -> None:
        """The callback gets the number of the step that made the node, if one did."""
        step_of = step_finder(record)
        for node in self._nodes:
            step = step_of(node)
            hook = functools.partial(_tell, callback, None if step is None else step.index)
            self._undo.callback(node.register_prehook(hook).remove)

    def run(self) -> list[tuple[torch.Tensor, torch.Tensor | None]]:
        """Each leaf, with its gradient."""
        outputs, seeds, keeps = self._outputs, self._seeds, self._keeps_graph
        if self._is_reentrant or not self._leaves:  # `grad` refuses these
            torch.autograd.backward(outputs, seeds, keeps)
            return [(x, x.grad) for x in self._accumulating]
        gradients = torch.autograd.grad(outputs, self._leaves, seeds, keeps, allow_unused=True)
        return list(zip(self._leaves, gradients, strict=True))


def _tell(callback: Callable[[int | None], object], index: int | None, gradients: object) -> None:
    callback(index)
