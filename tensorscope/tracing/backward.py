"""Runs a backward pass that touches no `.grad`, and watches each autograd node as it goes."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tensorscope.errors import HookError, UsageError
from tensorscope.record.steps import Statistics
from tensorscope.torch_compat import checkpoints
from tensorscope.torch_compat.internals import function_modes, set_function_modes
from tensorscope.torch_compat.nesting import main_tensors
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.tracing.checkpoints import Recomputation, collect_recomputations
from tensorscope.tracing.custom_backward import BackwardFault, trace_backward
from tensorscope.tracing.nodes import Node, UntracedGradients, is_custom, is_leaf_node
from tensorscope.tracing.nodes import autograd_graph as autograd_graph
from tensorscope.tracing.nodes import step_finder as step_finder
from tensorscope.tracing.statistics import first_position, statistics

Seeds = list[tuple[torch.Tensor, torch.Tensor]]  # outputs, each with its cotangent
Gradient = torch.Tensor | None


@dataclass(frozen=True, eq=False)
class NonfiniteGradient:
    """A gradient that holds NaN or inf, linked back to the node where that first appeared."""

    node: Node
    shape: tuple[int, ...]
    stats: Statistics
    position: tuple[int, ...] = ()  # of the first bad element, only where it first appeared
    earlier: "NonfiniteGradient | None" = None

    def path(self) -> list["NonfiniteGradient"]:
        """From where it first appeared to here."""
        path = [self]
        while path[-1].earlier is not None:
            path.append(path[-1].earlier)
        return path[::-1]


@dataclass
class BackwardPass:
    """What `run_backward` saw.

    Attributes:
        arrivals: The shape and statistics of the gradient that came into each node, in order.
        leaves: The statistics of each leaf's gradient.
        nonfinite: For each leaf whose gradient holds NaN or inf, the way that it came.
        running: If there is an error, the node that raised it.
        faults: For each custom function whose backward raised or gave a NaN or inf, where.
        recomputations: Of each traced checkpoint, in the order in which they ran.
    """

    arrivals: list[tuple[Node, tuple[int, ...], Statistics]] = field(default_factory=list)
    leaves: dict[torch.Tensor, Statistics | None] = field(default_factory=dict)
    nonfinite: dict[torch.Tensor, NonfiniteGradient] = field(default_factory=dict)
    error: Exception | None = None
    running: Node = None
    faults: dict[Node, BackwardFault] = field(default_factory=dict)
    recomputations: list[Recomputation] = field(default_factory=list)


def seeds_for(output: Any, loss: Callable[[Any], torch.Tensor] | None) -> Seeds:
    """What to differentiate; empty if none of it requires a gradient."""
    named = output.get("loss") if isinstance(output, dict) else getattr(output, "loss", None)
    if loss is not None:
        with UndoStack() as undo:
            undo.callback(set_function_modes, modes := function_modes())
            set_function_modes([*modes, UntracedGradients()])
            named = loss(output)
        if not isinstance(named, torch.Tensor) or named.numel() != 1:
            got = tuple(named.shape) if isinstance(named, torch.Tensor) else type(named).__name__
            raise UsageError(f"loss(output) must return a tensor with one element; got {got}.")
    tensors = [named] if isinstance(named, torch.Tensor) else main_tensors(output)
    tensors = [tensor for tensor in tensors if tensor.requires_grad]
    if scalars := [tensor for tensor in tensors if tensor.ndim == 0]:
        tensors = scalars[:1]
    generator = torch.Generator().manual_seed(0)
    return [(tensor, _cotangent(tensor, generator)) for tensor in tensors]


def is_reentrant(seeds: Seeds) -> bool:
    """Whether the graph has a reentrant checkpoint, whose own backward pass writes to `.grad`."""
    nodes = autograd_graph([output for output, _ in seeds])
    return any(node.name() == "CheckpointFunctionBackward" for node in nodes)


def run_backward(seeds: Seeds, parameters: Iterable[torch.Tensor] = ()) -> BackwardPass:
    """Differentiate the seeds, and keep an error in the result.

    A reversible layer runs a backward pass inside its own, which gives `parameters` a `.grad`
    that the graph does not show. That is read and taken back.
    """
    outputs, cotangents = zip(*seeds, strict=True)
    nodes = autograd_graph(outputs)
    leaves = [node.variable for node in nodes if is_leaf_node(node)]
    result = BackwardPass()
    nonfinite: dict[Node, NonfiniteGradient] = {}  # by the node that it flows into
    has_custom = any(map(is_custom, nodes))
    exposed = [x for x in parameters if x.requires_grad and x.is_leaf] if has_custom else []
    with UndoStack() as hooks:
        for parameter in exposed:
            hooks.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
        result.recomputations = collect_recomputations(hooks)
        hooks.callback(checkpoints.release, result)
        checkpoints.acquire(result)
        for node in filter(is_custom, nodes):
            trace_backward(node, result.faults, hooks)
        for node in nodes:
            if not is_leaf_node(node):
                after = functools.partial(_after_node, result, nonfinite, node)
                hooks.callback(node.register_hook(after).remove)
                note = functools.partial(_note_running, result, node)
                hooks.callback(node.register_prehook(note).remove)
        try:
            gradients = torch.autograd.grad(
                outputs, leaves, cotangents, retain_graph=True, allow_unused=True
            )
        except HookError:
            raise
        except Exception as error:
            result.error = error
            return result
        found = {x: y for x, y in zip(leaves, gradients, strict=True) if y is not None}
        for parameter in exposed:
            if (inner := parameter.grad) is not None:
                found[parameter] = found[parameter] + inner if parameter in found else inner
    by_leaf = {node.variable: x for node, x in nonfinite.items() if is_leaf_node(node)}
    for leaf, gradient in found.items():
        stats = result.leaves[leaf] = statistics(gradient)
        if stats and not stats.finite and leaf in by_leaf:
            result.nonfinite[leaf] = by_leaf[leaf]
    return result


def _cotangent(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Random, because a plain sum vanishes through a norm or a softmax. Masked places get none."""
    if tensor.numel() == 1 or tensor.is_nested:
        return torch.ones_like(tensor)
    # Scaled like a mean, so that float16 gradients overflow only if they would in training.
    noise = torch.randn(tensor.shape, generator=generator, device="cpu")
    noise = noise.div(tensor.numel() ** 0.5).to(tensor.device, tensor.dtype)
    return noise.where(tensor.isfinite(), 0) if tensor.layout is torch.strided else noise


def _note_running(result: BackwardPass, node: Node, incoming: Sequence[Gradient]) -> None:
    result.running = node


def _after_node(
    result: BackwardPass,
    nonfinite: dict[Node, NonfiniteGradient],
    node: Node,
    outgoing: Sequence[Gradient],
    incoming: Sequence[Gradient],
) -> None:
    arrived = next((gradient for gradient in incoming if gradient is not None), None)
    if arrived is not None and not arrived.is_nested and (stats := statistics(arrived)):
        result.arrivals.append((node, tuple(arrived.shape), stats))
    for gradient, (following, _) in zip(outgoing, node.next_functions, strict=False):
        if gradient is None or following is None or following in nonfinite:
            continue
        if (stats := statistics(gradient)) and not stats.finite:
            position: tuple[int, ...] = ()
            if node not in nonfinite and gradient.layout is torch.strided:
                position = first_position(~gradient.isfinite())
            nonfinite[following] = NonfiniteGradient(
                node, tuple(gradient.shape), stats, position, nonfinite.get(node)
            )
