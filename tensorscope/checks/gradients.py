"""Ties what a backward pass showed to the forward steps and the parameters."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch.nn.parameter import is_lazy

from tensorscope.checks.catalog import define
from tensorscope.checks.guard import guarded
from tensorscope.checks.lineage.wording import outside_phrase, step_phrase
from tensorscope.checks.located import at_step, finding
from tensorscope.record.exceptions import message_of
from tensorscope.record.findings import Cause, Finding, Link
from tensorscope.record.gradients import Gradients, ParameterGradient
from tensorscope.record.memory import is_view
from tensorscope.record.notation import listed, nonfinite_text, shape_text, shortened
from tensorscope.record.steps import Record, Statistics, Step
from tensorscope.replay.replayer import Replayer
from tensorscope.torch_compat.internals import autograd_number
from tensorscope.tracing.backward import (
    BackwardPass,
    Node,
    NonfiniteGradient,
    StepOf,
)
from tensorscope.tracing.ops import identify

NONFINITE_GRADIENT = define(
    "nonfinite-gradient",
    "The backward of this op gave a NaN or inf that reaches a parameter or input.",
)
BACKWARD_ERROR = define("backward-error", "The backward of this op raised an error.")

_STEEP = {
    ("sqrt", "rsqrt", "std", "cdist"): "a square root has no finite slope at 0",
    ("log", "log2", "log10", "xlogy"): "a log has no finite slope at 0",
    ("pow",): "a power below 1 has no finite slope at 0",
    ("div", "reciprocal"): "its slope divides by a number that is 0 or tiny",
    ("acos", "asin", "arccos", "arcsin", "atanh"): "it has no finite slope at -1 and 1",
    ("atan2", "angle", "hypot"): "it has no slope at the origin",
    ("eigh", "svd", "eig"): "it has no slope where two eigenvalues or singular values are equal",
}


def gradients_of(result: BackwardPass, step_of: StepOf, replayer: Replayer) -> Gradients:
    parameters = dict(replayer.names.parameters())
    findings: list[Finding] = []
    with guarded(replayer.record, "The explanation of the backward pass's error"):
        findings += _error_findings(result, step_of, replayer.record)
    with guarded(replayer.record, "The gradient check"):
        findings += _nonfinite_findings(result, step_of, parameters)
    rows = [] if result.error else list(_parameter_rows(result, parameters.items()))
    return Gradients(_by_step(result, step_of, replayer.record), rows, findings)


def _by_step(result: BackwardPass, step_of: StepOf, record: Record) -> dict[int, Statistics]:
    """A composite makes several nodes. The gradient of its output arrives at the last made."""
    found: dict[int, Statistics] = {}
    for node, shape, stats in sorted(result.arrivals, key=lambda x: autograd_number(x[0])):
        step = step_of(node)
        if step is not None and step.outputs and step.outputs[0].shape == shape:
            found[step.index] = stats
    for step in record.steps:  # one that returned its input, as dropout does in eval mode
        source = step.operands[0] if step.operands and step.outputs else None
        idle = step.first_node == step.stop_node and step.op not in ("detach", "data")
        if (
            source
            and idle
            and source.step in found
            and source.stats is step.outputs[0].stats is not None
        ):
            found.setdefault(step.index, found[source.step])
    return found


def _parameter_rows(
    result: BackwardPass, parameters: Iterable[tuple[str, torch.Tensor]]
) -> Iterator[ParameterGradient]:
    for name, parameter in parameters:
        shape = () if is_lazy(parameter) else tuple(parameter.shape)
        if parameter not in result.leaves:
            yield ParameterGradient(name, shape, "unused" if parameter.requires_grad else "frozen")
        elif (stats := result.leaves[parameter]) is None:
            yield ParameterGradient(name, shape, "ok")
        elif not stats.finite:
            yield ParameterGradient(name, shape, "nonfinite", stats, math.nan)
        else:
            count = parameter.numel()
            spread = stats.std * math.sqrt(count - 1) if count > 1 else 0
            norm = math.hypot(spread, stats.mean * math.sqrt(count)) if count else 0
            yield ParameterGradient(name, shape, "ok" if norm else "zero", stats, norm)


def _nonfinite_findings(
    result: BackwardPass, step_of: StepOf, parameters: dict[str, torch.Tensor]
) -> Iterator[Finding]:
    names = {parameter: f"`{name}`" for name, parameter in parameters.items()}
    by_origin: dict[object, tuple[list[NonfiniteGradient], list[str]]] = {}
    for leaf, gradient in result.nonfinite.items():
        path = gradient.path()
        step = step_of(path[0].node)
        key = (step.site, step.op) if step else path[0].node
        by_origin.setdefault(key, (path, []))[1].append(names.get(leaf, "an input"))
    for path, reached in by_origin.values():
        origin, step = path[0], step_of(path[0].node)
        why, hint = _why(step)
        first = "at" if origin.stats.nan + origin.stats.inf == 1 else "the first at"
        where = f" in {shape_text(origin.shape)}" if origin.shape else ""
        where += f", {first} {shape_text(origin.position)}" if origin.position else ""
        culprit = f"The backward of `{step.op}`" if step else origin.node.name()
        details = (
            f"{culprit} gave {nonfinite_text(origin.stats)}{where}{why}. "
            f"It reaches the gradient of {listed(dict.fromkeys(reached), most=3)}."
        )
        if step is None:
            cause = Cause("It first appears outside the traced steps, as in the `loss` function.")
        else:
            chain = tuple({x.step: x for item in path if (x := _link(item, step_of))}.values())
            cause = replace(_cause(step), chain=chain)
        yield _placed(
            finding(NONFINITE_GRADIENT(details, hint=hint), cause=cause), step, origin.node
        )


def _cause(step: Step) -> Cause:
    for value in step.operands:
        if value.step is None and value.has_nan:
            return Cause(f"It came from the NaN in {outside_phrase(value)}.", None, value.origin)
    return Cause("It first appears here, from a finite incoming gradient.", step.index)


def _why(step: Step | None) -> tuple[str, str]:
    if step is None:
        return "", ""
    if any(x.is_nonfinite for x in (*step.outputs, *step.operands)):
        return (
            ": the forward pass discarded a NaN or inf here, and 0 times that is NaN",
            "Make the operand safe before this op. `where` after it does not protect the backward.",
        )
    if step.op == "pow" and len(step.operands) == 2:
        why = ": its slope is not finite at a base of 0, nor in the exponent at a negative base"
        return why, "Keep the base above 0, as with `clamp_min`."
    for ops, why in _STEEP.items():
        if step.op.rstrip("_") in ops:
            return f": {why}", "Keep the operand away from that point, with an epsilon or a clamp."
    if step.outputs and step.outputs[0].dtype == torch.float16:
        return ": probably beyond the range of float16", "Compute this part in float32 or bfloat16."
    return "", ""


def _error_findings(result: BackwardPass, step_of: StepOf, record: Record) -> Iterator[Finding]:
    if result.error is None:
        return
    step = None if result.running is None else step_of(result.running)
    message = shortened(message_of(result.error).partition(" Hint:")[0], 300).replace("`", "'")
    cause = Cause()
    if step is not None and "inplace" in message and (writer := overwriter(step, record)):
        hint = f"Use the out-of-place form of `{writer.op}`, or clone first."
        cause = Cause(
            f"A tensor that it saved was overwritten at {step_phrase(writer)}.",
            writer.index,
            hint=hint,
        )
    violation = BACKWARD_ERROR(f"{type(result.error).__name__}: {message}")
    yield _placed(finding(violation, cause=cause), step, result.running)


def overwriter(step: Step, record: Record) -> Step | None:
    """The first later step to write to this one's output or operands, or to a view of one."""
    saved = {*step.outputs, *step.operands}
    for later in record.steps[step.index + 1 :]:
        if later.operands and not saved.isdisjoint(later.operands[0].history()):
            if identify(later.func).in_place or later.kwargs.get("inplace"):
                return later
            if is_view(later) and later.op != "data":  # autograd sees no write through `.data`
                saved.update(later.outputs)
    return None


def _link(gradient: NonfiniteGradient, step_of: StepOf) -> Link | None:
    step = step_of(gradient.node)
    if step is None:
        return None
    effect = f"{nonfinite_text(gradient.stats)} in its backward"
    return Link(step.index, step.op, step.module, step.site, gradient.shape, "", None, effect)


def _placed(found: Finding, step: Step | None, node: Node) -> Finding:
    return at_step(found, step) if step else replace(found, op=node.name() if node else "backward")
