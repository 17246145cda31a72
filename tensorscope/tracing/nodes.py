"""Ties autograd's nodes to the steps that made them.

Autograd numbers its nodes as it makes them, but each thread counts for itself. On CUDA a backward
pass has a thread of its own, so what it makes under `create_graph=True` is marked instead.
"""

import bisect
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tensorscope.record.function_steps import FunctionStep
from tensorscope.record.steps import Record, Step
from tensorscope.torch_compat.internals import (
    autograd_number,
    next_autograd_number,
    no_torch_function,
    node_of,
)
from tensorscope.torch_compat.nesting import Arguments, main_tensors
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.tracing.sites import Invoker

Node = Any  # torch.autograd.graph.Node, whose stub lacks most of its members
StepOf = Callable[[Node], Step | None]

_MAKER, _NO_STEP = "tensorscope.step", (0, 0)
_DIFFERENTIATED = "tensorscope.differentiated"


def autograd_graph(outputs: Sequence[torch.Tensor]) -> list[Node]:
    """Every node that a backward pass from these tensors can reach."""
    return _reached((torch.autograd.graph.get_gradient_edge(x).node for x in outputs), set())


def leaves_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    """What a backward pass from this tensor would accumulate into."""
    return [node.variable for node in autograd_graph([tensor]) if is_leaf_node(node)]


def is_leaf_node(node: Node) -> bool:
    """Whether it accumulates into its `variable`. A custom function's context may have one too."""
    return hasattr(node, "variable") and not is_custom(node)


def is_custom(node: Node) -> bool:
    """Whether it is the context of a custom `autograd.Function`."""
    return isinstance(node, torch.autograd.function.FunctionCtx)


def is_marked(node: Node) -> bool:
    """Whether a backward pass made it, so that its number says nothing."""
    return _MAKER in node.metadata


def mark_nodes(step: Step | None, arguments: Arguments, result: Any) -> None:
    """Mark what a call of `grad` or `backward` has added to the graph as this step's."""
    with no_torch_function():
        old = _reached(filter(None, map(node_of, main_tensors(arguments))), set())
        leaves = (x.variable for x in old if is_leaf_node(x))
        made = main_tensors([x.grad for x in leaves] if result is None else result)
        for node in _reached(filter(None, map(node_of, made)), set(old)):
            if not is_leaf_node(node):
                # Numbers, as the graph must not keep the record alive.
                node.metadata.setdefault(_MAKER, (step.index, id(step)) if step else _NO_STEP)


def differentiated(node: Node) -> Node | None:
    """If a traced backward pass made this node, the one whose backward it is a part of."""
    return node.metadata.get(_DIFFERENTIATED)


def with_sources_marked(invoke: Invoker, func: Any, args: Any, kwargs: Any) -> Any:
    """Run a backward pass that makes a graph, and note what `differentiated` will answer."""
    seen: set[Node] = set()
    with UndoStack() as undo:
        with no_torch_function():
            old = _reached(filter(None, map(node_of, main_tensors((args, kwargs)))), seen)
        for node in (x for x in old if not is_leaf_node(x)):
            undo.callback(node.register_hook(functools.partial(_mark_source, node, seen)).remove)
        return invoke(func, args, kwargs)


def _mark_source(source: Node, seen: set[Node], outgoing: Any, incoming: Any) -> None:
    with no_torch_function():
        _reached(filter(None, map(node_of, main_tensors(incoming))), seen)
        for node in _reached(filter(None, map(node_of, main_tensors(outgoing))), seen):
            if not is_leaf_node(node):
                node.metadata[_DIFFERENTIATED] = source


def mark_other_threads_nodes(tensor: torch.Tensor) -> None:
    """For an input that has a graph, as the weights of a meta-learner's inner loop do. Only
    another thread can have given out a number that this one has yet to reach."""
    if (last := node_of(tensor)) is not None:
        upcoming = next_autograd_number()
        for node in _reached([last], set()):
            if autograd_number(node) >= upcoming and not is_leaf_node(node):
                node.metadata.setdefault(_MAKER, _NO_STEP)


class UntracedGradients(TorchFunctionMode):
    """Marks the nodes that code which is no part of the run makes in a backward pass."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if kwargs and kwargs.get("create_graph"):
            mark_nodes(None, (args, kwargs), result)
        return result


def step_finder(record: Record) -> StepOf:
    """Finds the step that made an autograd node, or None for one made outside the run."""
    steps = [x for x in record.steps if not (x.failed or isinstance(x, FunctionStep))]
    functions = [x for x in record.steps if isinstance(x, FunctionStep) and not x.is_kernel]
    by_own_node = {step.first_node: step for step in reversed(functions)}

    def step_of(node: Node) -> Step | None:
        if is_marked(node):
            index, identity = node.metadata[_MAKER]
            return next((x for x in record.steps[index : index + 1] if id(x) == identity), None)
        number = autograd_number(node)
        index = bisect.bisect_right(steps, number, key=lambda step: step.stop_node)
        following = steps[index] if index < len(steps) else None
        if following is not None and number >= following.first_node:
            return following
        if number in by_own_node:
            return by_own_node[number]
        if following is not None and number == following.first_node - 1 and is_custom(node):
            return following  # one of torch's own functions, which has no step
        # Such as the view that torch makes of a result, or the write to its base.
        inside = functions[bisect.bisect_right(functions, number, key=lambda x: x.stop_node) :][:1]
        return next((step for step in inside if step.first_node <= number), None)

    return step_of


def _reached(starts: Iterable[Node], seen: set[Node]) -> list[Node]:
    nodes = [node for node in dict.fromkeys(starts) if node not in seen]
    seen.update(nodes)
    for node in nodes:  # grows as it goes
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                nodes.append(following)
    return nodes
