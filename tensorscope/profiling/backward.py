"""A backward pass as in training, which frees the graph as it goes and leaves no `.grad`."""

import bisect
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from tensorscope.errors import UsageError
from tensorscope.profiling.gradient_hooks import GradientHooks
from tensorscope.record.steps import Record
from tensorscope.torch_compat.internals import autograd_number
from tensorscope.torch_compat.nesting import main_tensors
from tensorscope.torch_compat.process_groups import has_group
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


class BackwardPass:
    """The backward pass of the sum of some outputs, made ready so that `run` does nothing else.

    Args:
        outputs: They all require gradients.
        first_node: The number of the call's first autograd node. Earlier ones are the user's.
        parameters: A reentrant checkpoint reaches leaves that its graph does not show.
        hooks: The user's, which do not fire.
        undo: Closing it puts `.grad` and the hooks back.

    Attributes:
        keeps_graph: Whether it goes on into a graph of the user's, and so may free nothing.
    """

    def __init__(
        self,
        outputs: list[torch.Tensor],
        first_node: int,
        parameters: Iterable[torch.Tensor],
        hooks: GradientHooks,
        undo: UndoStack,
    ) -> None:
        self._outputs, self._undo = outputs, undo
        self._seeds = [
            torch.ones_like(x) if x.is_nested else x.new_ones(()).expand(x.shape) for x in outputs
        ]
        nodes = autograd_graph(outputs)
        self._nodes = [x for x in nodes if not is_leaf_node(x)]
        leaves = [x.variable for x in nodes if is_leaf_node(x)]
        older = (x for x in self._nodes if autograd_number(x) < first_node)
        self._earlier = {x for x in older if not is_marked(x)}
        self.keeps_graph = bool(self._earlier)
        if has_checkpoint := any(map(is_reentrant, self._nodes)):
            leaves += (x for x in parameters if x.is_leaf and x.requires_grad)
        self._leaves = list(dict.fromkeys(leaves))
        # DDP's hooks are in C++ and cannot be set aside, but `grad` stops short of them.
        self._accumulates = has_checkpoint or not (leaves and has_group())
        self._gradients: Sequence[torch.Tensor | None] = ()
        hooks.set_aside(self._leaves, self._earlier, undo)

    def before_each_node(self, record: Record, callback: Callable[[int | None], object]) -> None:
        """The callback gets the number of the step that made the node, if one did."""
        step_of, steps = step_finder(record), record.steps
        for node in self._nodes:
            step = step_of(node)
            index = None if step is None else step.index
            if step is None and not (node in self._earlier or is_marked(node)):
                # TorchScript's ops are seen below autograd, once their nodes have been made.
                index = bisect.bisect(steps, autograd_number(node), key=lambda x: x.first_node)
            hook = functools.partial(_tell, callback, index if index != len(steps) else None)
            self._undo.callback(node.register_prehook(hook).remove)

    def run(self) -> None:
        outputs, seeds, keeps = self._outputs, self._seeds, self.keeps_graph
        if self._accumulates:
            torch.autograd.backward(outputs, seeds, keeps)
        else:
            leaves = self._leaves
            self._gradients = torch.autograd.grad(outputs, leaves, seeds, keeps, allow_unused=True)

    def take_gradients(self) -> list[tuple[torch.Tensor, torch.Tensor | None]]:
        """Each leaf with its gradient, as `zero_grad` takes them."""
        gradients = self._gradients or [x.grad for x in self._leaves]
        for leaf in self._leaves:
            leaf.grad = None
        return list(zip(self._leaves, gradients, strict=True))


def _tell(callback: Callable[[int | None], object], index: int | None, gradients: object) -> None:
    callback(index)
