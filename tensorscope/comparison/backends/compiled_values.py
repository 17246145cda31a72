"""Finds how far each op of compiled code deviates from the same op run eagerly."""

import difflib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from tensorscope.comparison.backends.compiled_runs import Outcome, inner_values
from tensorscope.comparison.backends.deviation import Deviation, same_elements
from tensorscope.comparison.backends.protocol import UntracedOutputs, Visit
from tensorscope.comparison.metrics.distance import Distance, measure, on_cpu
from tensorscope.comparison.metrics.tolerances import Tolerances
from tensorscope.comparison.outline import Activation, Crash, Operation, RunOutline
from tensorscope.torch_compat.graph_taps import Tapped
from tensorscope.tracing.ops import identify
from tensorscope.tracing.statistics import statistics


@dataclass(frozen=True)
class EagerRun:
    """The source of compiled code, run op by op.

    Attributes:
        compiled_steps: The steps that are reached through a compiled function or module.
        paths: Those of the modules that were called, by their ids.
        visit: Runs it again.
    """

    outline: RunOutline
    compiled_steps: Collection[int]
    paths: Mapping[int, str]
    visit: Callable[[Collection[Activation], Visit], None]


def looked_inside(
    real: UntracedOutputs, call: Callable[[], Outcome], eager: EagerRun
) -> UntracedOutputs:
    """The `real` result of `call`, with the deviations if they can be had."""
    run = eager.outline
    tolerances = Tolerances((run, run), None, None)
    outputs = {label: x for label, x in run.root.outputs.items() if x.stats}
    if outputs.keys() != real.tensors.keys():
        return real

    def distance(label: str, other: torch.Tensor) -> Distance:
        tolerance = tolerances.between(outputs[label], outputs[label])
        return measure(real.tensors[label], other, tolerance)

    values: dict[Activation, torch.Tensor] = {}
    eager.visit({*outputs.values()}, lambda x, tensor: values.update({x: on_cpu(tensor).clone()}))
    faults = {label: distance(label, values[x]) for label, x in outputs.items() if x in values}
    is_faulty = any(map(tolerances.exceeds_rounding, faults.values()))
    if len(faults) < len(outputs) or (is_faulty and real.other_rng):
        return real

    def is_real(outcome: Outcome) -> bool:
        if isinstance(outcome, Crash) or outcome.tensors.keys() != outputs.keys():
            return False
        apart = ((distance(x, tensor), faults[x]) for x, tensor in outcome.tensors.items())
        return all(
            not tolerances.exceeds_rounding(x) or x.rel_error < fault.rel_error / 10
            for x, fault in apart
        )

    tapped = inner_values(call, is_real, search=is_faulty)
    if not tapped:
        return replace(real, is_stale=tapped is None and is_faulty)
    alignment = _Alignment(eager, tapped, is_faulty)
    return replace(real, deviations=_measured(eager, alignment, tolerances))


class _Alignment:
    """Finds the eager run's op for each node of the graphs, by module, name and order.

    Attributes:
        values: The compiled ones.
        hidden: The results whose compiled values were left out.
        at_boundary: Modules' outputs that the two reach by other ops.
    """

    def __init__(self, eager: EagerRun, tapped: Sequence[Tapped], is_faulty: bool) -> None:
        self.values: dict[Activation, torch.Tensor] = {}
        self.hidden: set[Activation] = set()
        self.at_boundary: set[Activation] = set()
        steps = (x for x in eager.outline.operations if x.index in eager.compiled_steps)
        made = [(step, x) for step in steps for x in step.outputs]
        nodes = []
        for tap, _ in tapped:
            path = next((eager.paths[x] for x in reversed(tap.modules) if x in eager.paths), "")
            function = tap.function
            nodes.append((path, function if isinstance(function, str) else identify(function).name))
        keys = [(step.call.path, step.name) for step, _ in made]
        blocks = difflib.SequenceMatcher(None, keys, nodes, autojunk=False).get_opcodes()
        for kind, start, end, first, last in blocks:
            if kind == "equal":
                for (_, x), (_, value) in zip(made[start:end], tapped[first:last], strict=True):
                    self._add(x, value)
            elif is_faulty and end and last and keys[end - 1][0] == nodes[last - 1][0]:
                (step, x), (tap, value) = made[end - 1], tapped[last - 1]
                if tap.leaves_module and x in step.call.outputs.values():
                    self._add(x, value)
                    self.at_boundary.add(x)

    def fused_into(self, activation: Activation) -> list[Operation]:
        found, waiting = set[Operation](), [activation]
        while waiting:
            producer = waiting.pop().producer
            for x in producer.inputs if producer else ():
                if x in self.hidden and x.producer is not None and x.producer not in found:
                    found.add(x.producer)
                    waiting.append(x)
        return sorted(found, key=lambda x: x.index)

    def _add(self, activation: Activation, value: torch.Tensor | None) -> None:
        if value is None:
            self.hidden.add(activation)
        elif activation.stats and activation.writable and value.shape == activation.shape:
            self.values[activation] = value.to(activation.dtype)


def _measured(
    eager: EagerRun, alignment: _Alignment, tolerances: Tolerances
) -> dict[Activation, Deviation]:
    deviations = {}

    def visit(activation: Activation, tensor: torch.Tensor) -> None:
        given, compiled = on_cpu(tensor), alignment.values.pop(activation)
        if not compiled.isfinite().all():
            activation.stats = statistics(compiled)
        if not same_elements(given, compiled).all():
            distance = measure(given, compiled, tolerances.between(activation, activation))
            deviations[activation] = Deviation(
                given.clone(),
                compiled,
                distance.rel_error,
                not distance.fails,
                alignment.fused_into(activation),
                activation in alignment.at_boundary,
            )
            tensor.copy_(compiled)

    eager.visit(list(alignment.values), visit)
    return deviations
