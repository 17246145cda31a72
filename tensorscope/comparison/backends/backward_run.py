"""Differentiates one traced call of a comparison, and shows each gradient as it is made."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from tensorscope.comparison.backends.activation_observers import Address, VisitObserver
from tensorscope.comparison.backends.output_tensors import output_tensors
from tensorscope.comparison.backends.protocol import Visit
from tensorscope.comparison.metrics.distance import on_cpu
from tensorscope.comparison.op_kinds import only_moves
from tensorscope.comparison.outline import Activation, Crash, Operation, RunOutline, UsedWeight
from tensorscope.record.steps import ModuleCall, Record, Step, Value
from tensorscope.replay.verifier import live_operands
from tensorscope.torch_compat.internals import no_torch_function, storage_key
from tensorscope.torch_compat.nesting import Arguments, tensors_in
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.tracing.backward import Gradient, Seeds, is_reentrant
from tensorscope.tracing.failure import hide_tracer_frames, release_frames
from tensorscope.tracing.nodes import Node, autograd_graph, is_leaf_node, step_finder
from tensorscope.tracing.ops import Op
from tensorscope.tracing.tracer import Tracer

Differentiated = Activation | UsedWeight


@dataclass(frozen=True)
class BackwardRequest:
    """What a backward pass is to start from and to show.

    Attributes:
        seeds: The gradient of each output.
        see: Gets the gradient of each of `wanted`. What it returns goes on in its place.
        split: Those whose gradient is also wanted apart, for each op that adds to it.
        visited: The activations that `visit` sees in the forward pass, and may write to.
    """

    seeds: Mapping[Activation, torch.Tensor]
    wanted: Collection[Differentiated]
    see: Callable[[Differentiated, torch.Tensor], Gradient]
    split: Collection[Differentiated] = ()
    visited: Collection[Activation] = ()
    visit: Visit = lambda activation, tensor: None


@dataclass
class BackwardOutcome:
    """What a backward pass showed, beside the gradients.

    Attributes:
        starved: Those that require a gradient and got none.
        leaves: The tensor of each weight that requires a gradient.
    """

    starved: set[Differentiated] = field(default_factory=set)
    leaves: dict[UsedWeight, torch.Tensor] = field(default_factory=dict)
    terms: dict[Differentiated, dict[Operation, torch.Tensor]] = field(default_factory=dict)
    crash: Crash | None = None


class BackwardObserver(VisitObserver):
    """Notes where each wanted tensor is in autograd's graph, and then differentiates."""

    def __init__(
        self, run: RunOutline, addresses: Mapping[Activation, Address], request: BackwardRequest
    ) -> None:
        super().__init__({addresses[x]: x for x in request.visited}, request.visit)
        self.outcome = BackwardOutcome()
        self._run, self._request = run, request
        wanted = (x for x in request.wanted if isinstance(x, Activation))
        self._activations = {addresses[x]: x for x in wanted}
        self._edges: dict[Activation, tuple[torch.Tensor, GradientEdge]] = {}
        self._waiting: dict[int, tuple[Activation, torch.Tensor]] = {}
        self._outputs: Mapping[str, torch.Tensor] = {}
        self._stored: dict[Value, torch.Tensor] = {}
        self._seen: set[Differentiated] = set()
        self._running: Node = None

    def op_starts(self, tracer: Tracer, step: Step, op: Op, arguments: Arguments) -> None:
        for value, tensor in live_operands(step, arguments):
            if value.step is None and value.origin != "input":
                self._stored[value] = tensor

    def see(self, tracer: Tracer, address: Address, tensor: torch.Tensor) -> None:
        super().see(tracer, address, tensor)
        # A custom function's or TorchScript's result joins the graph after its op has returned.
        waiting, _ = self._waiting.pop(id(tensor), (None, None))
        activation = self._activations.pop(address, waiting)
        if activation is None or tensor.shape != activation.shape:
            return
        with no_torch_function(), torch.enable_grad():
            if tensor.grad_fn is not None or (tensor.requires_grad and not activation.producer):
                self._edges[activation] = tensor, get_gradient_edge(tensor)
            else:
                self._waiting[id(tensor)] = activation, tensor

    def at_boundary(
        self, tracer: Tracer, call: ModuleCall | None, side: str, tensors: dict[str, torch.Tensor]
    ) -> None:
        super().at_boundary(tracer, call, side, tensors)
        if call is None:
            self._outputs = tensors

    def after_run(self, record: Record, undo: UndoStack) -> None:
        """Run the backward pass of the call that has just returned."""
        outcome, request = self.outcome, self._request
        seeds = _seeded(self._run, self._outputs, request.seeds)
        nodes = autograd_graph([x for x, _ in seeds])
        self._find_leaves(record, [x.variable for x in nodes if is_leaf_node(x)])
        edges: dict[Differentiated, GradientEdge] = {x: y for x, (_, y) in self._edges.items()}
        edges |= {x: get_gradient_edge(y) for x, y in outcome.leaves.items()}
        # One tensor may be several activations, as after a dropout in eval mode. The last is first.
        at_node: dict[Node, list[tuple[Differentiated, int]]] = {}
        for key, edge in reversed(edges.items()):
            if key in request.wanted:
                at_node.setdefault(edge.node, []).append((key, edge.output_nr))
        step_of = step_finder(record)
        for node in (x for x in nodes if not is_leaf_node(x)):
            before = functools.partial(self._before, node, at_node.get(node, ()))
            undo.callback(node.register_prehook(before).remove)
            fed = [
                (place, key)
                for place, (following, number) in enumerate(node.next_functions)
                for key, output in at_node.get(following, ())
                if key in request.split and output == number
            ]
            if fed and (step := step_of(node)) is not None:
                after = functools.partial(self._after, self._run.operations[step.index], fed)
                undo.callback(node.register_hook(after).remove)
        try:
            gradients = _leaf_gradients(seeds, outcome.leaves.values(), undo)
        except Exception as error:
            if self.is_busy:
                raise
            outcome.crash = _crash(error, self._running and step_of(self._running))
            return
        for node, keys in at_node.items():
            if is_leaf_node(node) and (gradient := gradients.get(node.variable)) is not None:
                self._before(node, keys, [gradient])
        # A write to a view takes the view's old node out of the graph.
        moved = {x for x, (y, edge) in self._edges.items() if y.grad_fn not in (None, edge.node)}
        outcome.starved = {x for x in edges if x in request.wanted} - self._seen - moved

    def _find_leaves(self, record: Record, reached: Sequence[torch.Tensor]) -> None:
        """TorchScript's ops get an alias of each weight, and autograd the weight itself. Once
        it has warmed up, the aliases have no names, and activations come as aliases too."""
        by_memory = {_memory(x): x for x in reached}
        for step, operation in zip(record.steps, self._run.operations, strict=False):
            tensors = [self._stored[x] for x in step.operands if x in self._stored]
            if has_changed := len(tensors) != len(operation.weights):
                tensors = [x.read() for x in operation.weights]
            for weight, tensor in zip(operation.weights, tensors, strict=True):
                may_be_alias = has_changed or tensor.requires_grad or not weight.name
                is_alias = may_be_alias and not isinstance(tensor, torch.nn.Parameter)
                leaf = by_memory.get(_memory(tensor), tensor) if is_alias else tensor
                if leaf.requires_grad and leaf.is_leaf:
                    self.outcome.leaves[weight] = leaf

    def _before(
        self, node: Node, keys: Iterable[tuple[Differentiated, int]], arriving: Sequence[Gradient]
    ) -> tuple[Gradient, ...]:
        self._running, self.is_busy, gradients = node, True, list(arriving)
        for key, number in keys:
            if (gradient := gradients[number]) is not None:
                self._seen.add(key)
                replaced = self._request.see(key, gradient)
                gradients[number] = gradient if replaced is None else replaced
        self.is_busy = False
        return tuple(gradients)

    def _after(
        self,
        operation: Operation,
        fed: Sequence[tuple[int, Differentiated]],
        leaving: Sequence[Gradient],
        arrived: Any,
    ) -> None:
        for place, key in fed:
            if (gradient := leaving[place]) is not None and gradient.shape == key.shape:
                terms = self.outcome.terms.setdefault(key, {})
                reader = _reader(key, operation)
                terms[reader] = terms.get(reader, 0) + on_cpu(gradient)


def keeping_inputs(
    model: Callable[..., Any], leaves: dict[str, torch.Tensor]
) -> Callable[..., Any]:
    """The model, as a function that notes the leaf which each input is, or is a copy of."""

    def call(*args: Any, **kwargs: Any) -> Any:
        inputs = (x for x in tensors_in((args, kwargs), objects=False) if x[1].requires_grad)
        leaves.update((label, autograd_graph([x])[-1].variable) for label, x in inputs)
        return model(*args, **kwargs)

    return call


def end_gradients(
    run: RunOutline,
    inputs: Mapping[str, torch.Tensor],
    output: Any,
    seeds: Mapping[Activation, torch.Tensor],
    weights: Mapping[UsedWeight, torch.Tensor],
    undo: UndoStack,
) -> dict[Differentiated, torch.Tensor]:
    """The gradients of the weights and of the inputs, from the output of an untraced call."""
    seeded = _seeded(run, output_tensors(output).tensors, seeds)
    found = _leaf_gradients(seeded, weights.values(), undo)
    leaves: list[tuple[Differentiated, torch.Tensor]] = [*weights.items()]
    leaves += ((x, inputs[label]) for label, x in run.inputs.items() if label in inputs)
    return {key: on_cpu(found[x]) for key, x in leaves if x in found}


def _seeded(
    run: RunOutline, tensors: Mapping[str, torch.Tensor], seeds: Mapping[Activation, torch.Tensor]
) -> Seeds:
    outputs = {x: tensors[label] for label, x in run.root.outputs.items() if label in tensors}
    return [(x, seeds[key]) for key, x in outputs.items() if key in seeds and x.requires_grad]


def _leaf_gradients(
    seeds: Seeds, parameters: Iterable[torch.Tensor], undo: UndoStack
) -> dict[torch.Tensor, torch.Tensor]:
    """Differentiate the seeds. `undo` puts back every `.grad`, which a reentrant checkpoint or a
    reversible layer writes to."""
    if not seeds:
        return {}
    outputs = [x for x, _ in seeds]
    cotangents = [y.to(x.device, x.dtype) for x, y in seeds]
    leaves = [x.variable for x in autograd_graph(outputs) if is_leaf_node(x)]
    exposed = list(dict.fromkeys([*leaves, *parameters]))
    for leaf in exposed:
        undo.callback(setattr, leaf, "grad", leaf.grad)
        leaf.grad = None
    found: dict[torch.Tensor, torch.Tensor] = {}
    # The graph is kept, since part of it may be the user's.
    if is_reentrant(seeds):
        torch.autograd.backward(outputs, cotangents, retain_graph=True)
    else:
        gradients = torch.autograd.grad(outputs, leaves, cotangents, True, allow_unused=True)
        found = {x: y for x, y in zip(leaves, gradients, strict=True) if y is not None}
    return found | {
        x: x.grad + found[x] if x in found else x.grad for x in exposed if x.grad is not None
    }


def _memory(tensor: torch.Tensor) -> object:
    if tensor.layout is not torch.strided:
        return id(tensor)
    return storage_key(tensor), tensor.storage_offset(), tensor.shape


def _reader(key: Differentiated, operation: Operation) -> Operation:
    """An op that hands its input on has no node, so its term comes from an op further on."""
    if isinstance(key, UsedWeight) or operation in key.consumers:
        return operation
    return next((x for x in reversed(key.consumers) if only_moves(x)), operation)


def _crash(error: Exception, step: Step | None) -> Crash:
    hide_tracer_frames(error)
    release_frames(error)
    if step is None:
        return Crash(error, op="backward")
    return Crash(error, step.module, f"{step.op} backward", step.index, step.site)
