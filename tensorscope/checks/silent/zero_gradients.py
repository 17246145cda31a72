"""Follows a measured gradient back from the loss, to the op after which none is left."""

import enum
import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorscope.checks.catalog import define
from tensorscope.checks.lineage.search import SearchCache, setters
from tensorscope.checks.lineage.tracked import shape_of
from tensorscope.checks.lineage.wording import link, step_phrase
from tensorscope.checks.located import at_step, finding
from tensorscope.checks.silent import zero_reasons
from tensorscope.checks.silent.producers import (
    carried,
    has_weights,
    is_zero,
    layers_phrase,
    line_of,
    upstream,
)
from tensorscope.checks.silent.zero_reasons import Kind, Reason
from tensorscope.record.findings import Cause, Finding
from tensorscope.record.gradients import Gradients
from tensorscope.record.op_traits import (
    CONSTANTS,
    JOINS,
    PRESERVING,
    RECURRENT,
    draws_random_numbers,
)
from tensorscope.record.steps import Record, Statistics, Step, Value

ZERO_GRADIENT = define(
    "zero-gradient", "An op leaves the layers before it no gradient, or as good as none.", "warning"
)

FAINT = 1e-4  # a share of a gradient that is as good as none
CONVERGED = 1e-3  # a loss this small has a right to no gradient

_NOISE = 1e-6  # what rounding leaves of a gradient that cancels
_MIN_WIDTH = 16  # fewer units can all be off for one batch by chance
_LINEAR = PRESERVING | JOINS | {"add", "sub", "rsub", "neg", "mul", "div", "mean", "sum"}
_ACTIVATIONS = zero_reasons.RECTIFIERS | zero_reasons.CLAMPS | zero_reasons.SQUASHING


class Stage(enum.IntEnum):
    """What lies between a value and the loss."""

    TERM = 0  # only sums and weights
    OUTPUT = 1  # the loss function too
    HIDDEN = 2  # a layer too


@dataclass(frozen=True)
class Blockage:
    """A step that leaves some parameters without a gradient.

    Attributes:
        parameters: They get theirs by no other way. The nearest to the loss comes first.
        is_total: Whether no parameter at all has a gradient.
    """

    step: Step
    reason: Reason
    stage: Stage
    parameters: list[Value]
    is_total: bool

    def finding(self, duration: str = "") -> Finding:
        """`duration` ends the sentence about the layers."""
        layers = layers_phrase(x.name for x in reversed(self.parameters))
        details = f"{self.reason.text}. That leaves {layers} no gradient{duration}."
        chain = (link(self.step, self.step.outputs[0], "The gradient stops"),)
        cause = Cause(
            f"The gradient stops at {step_phrase(self.step)}.", self.step.index, "", chain
        )
        violation = ZERO_GRADIENT(details, hint=self.reason.hint)
        return at_step(finding(violation, cause=cause), self.step)


class _Way(NamedTuple):
    """The way back to a value that keeps most of the gradient."""

    share: float = 1.0
    stage: Stage = Stage.TERM
    chain: int = 0
    blocked: tuple[Step, "_Way"] | None = None  # where it fell below `FAINT`, and the way there


def faint_limit(norms: Iterable[float]) -> float:
    """A parameter's gradient below this is faint beside the largest, or too small for any use."""
    return max(FAINT * max(norms, default=0), 1e-7)


def blockages(
    record: Record,
    losses: Sequence[Value],
    gradients: Mapping[Value, float],
    norms: Mapping[str, float],
    cuts: Container[Value],
    older: Mapping[Value, Sequence[Value]],
) -> list[Blockage]:
    """The steps that starve a layer, other than by design, the one that starves most first.

    Args:
        record: The forward pass.
        losses: Where the backward passes started.
        gradients: The length of the gradient at each value where it was measured.
        norms: The same for the parameters that have one, by name.
        cuts: The values that have no graph, though their operands do.
        older: The parameters behind each value that came into the run with a graph.
    """
    limit, ways = faint_limit(norms.values()), _ways(record, losses, gradients, norms, cuts)
    low = {name for name, norm in norms.items() if norm < limit}
    is_total = len(low) == len(norms)
    found: dict[object, Blockage] = {}
    for value, way in ((y, way) for x, way in ways.items() for y in older.get(x, [x])):
        if way.blocked and value.origin == "parameter" and value.name in low:
            step, there = way.blocked
            lengths = [
                norms.get(x.name) if x.origin == "parameter" else gradients.get(x)
                for x in zero_reasons.factors(step)
            ]
            if any(lengths):  # the factor that is zero gets a gradient, so it will not stay zero
                continue
            reason = zero_reasons.reason_for(step, there.share, there.chain, lengths)
            if reason.kind in (Kind.OTHER, Kind.ZERO_FACTOR, Kind.ZERO_START):
                incoming = gradients.get(step.outputs[0], math.inf)
                reason = zero_reasons.underflow_reason(step, incoming) or reason
            blockage = Blockage(step, reason, there.stage, [], is_total)
            if not _is_by_design(blockage, record, gradients):
                found.setdefault((line_of(step.site), step.op), blockage).parameters.append(value)
    return sorted(filter(_starves_a_layer, found.values()), key=lambda x: -len(x.parameters))


def zero_gradient_findings(
    record: Record, gradients: Gradients, cuts: Container[Value]
) -> Iterator[Finding]:
    """What one backward pass can tell: the blockages that another batch would hardly lift."""
    norms = {row.name: row.norm for row in gradients.parameters if row.norm is not None}
    if gradients.findings or min(norms.values(), default=1) >= faint_limit(norms.values()):
        return
    outputs = ((record.steps[index].outputs[0], x) for index, x in gradients.steps.items())
    measured = {value: _length(stats, value.numel) for value, stats in outputs}
    losses = [x for x in record.results if x in measured or x.step is None]
    losses = [x for x in losses if x.shape == ()] or losses
    for blockage in blockages(record, losses, measured, norms, cuts, {}):
        step, kind = blockage.step, blockage.reason.kind
        if kind is Kind.STEP_FUNCTION:  # a quantised model is rightly run with them
            is_certain = (step.call is None or step.call.training) and not step.site.node
        elif kind is Kind.SATURATED:
            sizes = shape_of(step.outputs[0])
            width = math.prod(sizes) if blockage.is_total else max(sizes[1:2] + sizes[-1:] or (0,))
            is_certain = width >= _MIN_WIDTH and not has_converged(losses)
            is_certain &= blockage.stage >= (Stage.OUTPUT if blockage.is_total else Stage.HIDDEN)
        else:
            is_certain = kind is Kind.ZERO_START
        if is_certain:
            yield blockage.finding()


def single_output_normalised(step: Step, record: Record, cache: SearchCache) -> Finding | None:
    """A finding if this step normalises a layer's only output. Another axis may be 1 by chance."""
    if (axis := zero_reasons.single_axis(step)) is None:
        return None
    makers = setters(step.operands[0], axis, record, cache)
    layer = makers[0] if len(makers) == 1 else None
    if not isinstance(layer, Step) or not has_weights(layer):
        return None
    weight = next(x for x in layer.operands if x.origin == "parameter")
    rank = len(shape_of(layer.outputs[0]))
    outputs = rank - 1 if layer.op == "linear" else 1 if layer.op.startswith("conv") else None
    if outputs is None or shape_of(layer.outputs[0])[outputs] != 1:
        return None
    reason = zero_reasons.single_reason(step)
    details = f"{reason.text}. No gradient goes through it to {layers_phrase([weight.name])}."
    chain = (link(layer, layer.outputs[0], "Has one output", outputs), link(step, step.operands[0]))
    text = f"That axis holds the one output of {step_phrase(layer, step.index)}."
    return finding(
        ZERO_GRADIENT(details, hint=reason.hint), cause=Cause(text, layer.index, "", chain)
    )


def has_converged(losses: Sequence[Value]) -> bool:
    return all(
        x.numel == 1 and x.stats is not None and abs(x.stats.mean) < CONVERGED for x in losses
    )


def _ways(
    record: Record,
    losses: Sequence[Value],
    gradients: Mapping[Value, float],
    norms: Mapping[str, float],
    cuts: Container[Value],
) -> dict[Value, _Way]:
    ways = {x: _Way(stage=Stage.TERM if x.numel == 1 else Stage.OUTPUT) for x in losses}

    def offer(value: Value, way: _Way) -> None:
        for version in value.history():  # a write through a view is no output of its step
            if (best := ways.get(version)) is None or way.share > best.share:
                ways[version] = way
            if version.before is not None and version.step is not None:
                for written in record.steps[version.step].outputs:
                    ways.setdefault(written, way)

    for step in reversed(record.steps):
        outputs = [x for x in step.outputs if x in ways and x.can_be_nan and x not in cuts]
        if not outputs or step.op in ("detach", "data"):
            continue
        way = max((ways[x] for x in outputs), key=lambda x: x.share)
        incoming = gradients.get(outputs[0]) if len(step.outputs) == 1 else None
        if step.op in RECURRENT and _has_stuck_gates(step, gradients, norms):
            way = _through(step, way, 0.0)
        for operand in carried(step):
            outgoing = gradients.get(operand)
            if step.op in RECURRENT:  # one weight can be idle, as for an input of zeros
                outgoing = None
            elif operand.origin == "parameter":  # its norm may be of another scale, as when clipped
                outgoing = 0.0 if norms.get(operand.name) == 0 else None
            offer(operand, _through(step, way, _slope(step, operand, incoming, outgoing)))
    return ways


def _slope(step: Step, operand: Value, incoming: float | None, outgoing: float | None) -> float:
    """The share that a step passes to an operand. Weights scale gradients freely, so that is 1
    unless it is nothing or the op is an activation."""
    op = step.op.rstrip("_")
    if not incoming or not math.isfinite(incoming):
        return 1.0
    if op in zero_reasons.STEP_FUNCTIONS:
        return 0.0
    if zero_reasons.has_one_key(step):
        return float(operand is step.argument(2, "value"))
    if operand is step.operands[0] and zero_reasons.single_axis(step) is not None:
        return 0.0
    if outgoing is None or not (share := outgoing / incoming) < 1:
        return 1.0
    if op in zero_reasons.SQUASHING or (op in _ACTIVATIONS and share < FAINT):
        return share
    return share if share == 0 or (op in zero_reasons.SOFTMAXES and share < _NOISE) else 1.0


def _has_stuck_gates(
    step: Step, gradients: Mapping[Value, float], norms: Mapping[str, float]
) -> bool:
    """A recurrent layer is one op. Its gates are saturated if not even its biases get a part of
    the gradient that it is given."""
    incoming = max(gradients.get(x, 0) for x in step.outputs)
    own = [norms[x.name] for x in step.operands if x.origin == "parameter" and x.name in norms]
    return len(own) > 2 and max(own) < min(FAINT * incoming, faint_limit(norms.values()))


def _through(step: Step, way: _Way, slope: float) -> _Way:
    if way.blocked:
        return way
    chain = 1 if slope < FAINT else way.chain + (slope < 1)
    there = way._replace(share=way.share * slope, chain=chain)
    if there.share < FAINT:
        return there._replace(blocked=(step, there))
    is_square = len(step.operands) == 2 and step.operands[0] is step.operands[1]
    is_linear = step.op.rstrip("_") in _LINEAR and not is_square
    stage = Stage.TERM if is_linear else Stage.HIDDEN if has_weights(step) else Stage.OUTPUT
    return there._replace(stage=max(way.stage, stage))


def _is_by_design(blockage: Blockage, record: Record, measured: Container[Value]) -> bool:
    """A hinge that is met, a term with no weight yet, or a part that is idle."""
    step, kind = blockage.step, blockage.reason.kind
    pair = zero_reasons.factors(step)
    if not all(x.numel for x in step.outputs):
        return True
    if blockage.is_total or kind not in (Kind.SATURATED, Kind.ZERO_FACTOR, Kind.OTHER):
        return False
    if kind is Kind.OTHER or blockage.stage is Stage.TERM:
        return True
    idle = [x for x in pair if x not in measured and x.origin not in ("parameter", "buffer")]
    return any(_is_idle_input(x, step, record) for x in idle)


def _is_idle_input(factor: Value, step: Step, record: Record) -> bool:
    """Whether a zero factor is a mask, or an input that other batches may well have."""
    if has_weights(step) and not step.op.startswith("mul"):
        maker = record.producer(factor)
        is_first = not any(map(has_weights, record.steps[: step.index]))
        return not is_first or (maker is not None and maker.op in CONSTANTS)
    for value in upstream([factor], record):
        maker = record.producer(value)
        if value.origin == "input" or (maker and draws_random_numbers(maker.op)):
            return True
    return not is_zero(factor)


def _starves_a_layer(blockage: Blockage) -> bool:
    """A lone temperature may well rest at its bound."""
    if blockage.is_total or blockage.reason.kind is Kind.STEP_FUNCTION:
        return True
    return any(len(shape_of(x)) > 1 for x in blockage.parameters)


def _length(stats: Statistics, count: int) -> float:
    spread = stats.std * math.sqrt(count - 1) if count > 1 else 0
    return math.hypot(spread, stats.mean * math.sqrt(count)) if count else 0.0
