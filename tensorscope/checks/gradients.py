"""Ties what a backward pass showed to the forward steps and the parameters."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch.nn.parameter import is_lazy

from tensorscope.checks.catalog import UNEXPLAINED, Violation, define
from tensorscope.checks.crashes.explain import explain
from tensorscope.checks.guard import guarded
from tensorscope.checks.lineage.wording import link, outside_phrase, step_phrase
from tensorscope.checks.located import at_step, finding
from tensorscope.checks.numerics.reasons import only_overflows
from tensorscope.checks.numerics.zero_wording import explain_zero
from tensorscope.checks.numerics.zeros import Zero, ZeroKind, ZeroSearch
from tensorscope.checks.operand_names import operand_names
from tensorscope.checks.operands import element_text
from tensorscope.checks.recomputation import raising_difference, silent_differences
from tensorscope.checks.slopes import why_nonfinite
from tensorscope.record.exceptions import message_of
from tensorscope.record.findings import Cause, Finding, Link
from tensorscope.record.function_steps import FunctionStep
from tensorscope.record.gradients import Gradients, ParameterGradient
from tensorscope.record.memory import is_view
from tensorscope.record.notation import listed, nonfinite_text, shape_text, shortened
from tensorscope.record.steps import Record, Statistics, Step
from tensorscope.replay.replayer import Replayer
from tensorscope.torch_compat.internals import autograd_number
from tensorscope.torch_compat.offloading import home_of
from tensorscope.tracing.backward import BackwardPass, NonfiniteGradient
from tensorscope.tracing.custom_backward import BackwardFault, last_line
from tensorscope.tracing.failure import Failure
from tensorscope.tracing.nodes import Node, StepOf, differentiated, is_custom
from tensorscope.tracing.ops import identify
from tensorscope.tracing.source import place
from tensorscope.tracing.tracer import Tracer

NONFINITE_GRADIENT = define(
    "nonfinite-gradient",
    "The backward of this op gave a NaN or inf that reaches a parameter or input.",
)
BACKWARD_ERROR = define("backward-error", "The backward of this op raised an error.")

BAD_RETURN = re.compile("returned an? (invalid gradient|incorrect number|gradient different)")
BAD_RETURN_HINT = "Return one gradient for each argument, shaped like it, or else None."


def gradients_of(result: BackwardPass, step_of: StepOf, replayer: Replayer) -> Gradients:
    parameters = dict(replayer.names.parameters())
    parameters |= {replayer.names.locate(x, ())[1]: x for x in result.leaves if home_of(x)}
    findings: list[Finding] = []
    with guarded(replayer.record, "The explanation of the backward pass's error"):
        findings += _error_findings(result, step_of, replayer.record)
    with guarded(replayer.record, "The gradient check"):
        findings += _nonfinite_findings(result, step_of, parameters, replayer.record)
    with guarded(replayer.record, "The check of recomputation"):
        if result.error is None and not replayer.tape.edits.made:
            findings += silent_differences(result.recomputations)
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
        if isinstance(step, FunctionStep):  # a checkpoint that ran as plain code has no node
            if (
                step.outputs
                and (inner := step.returned[0].step or 0) in found
                and inner >= step.start
            ):
                found.setdefault(step.index, found[inner])
            continue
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
    result: BackwardPass, step_of: StepOf, parameters: dict[str, torch.Tensor], record: Record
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
        fault = result.faults.get(origin.node)
        why, hint = ("", "") if fault else _why(step, origin)
        first = "at" if origin.stats.nan + origin.stats.inf == 1 else "the first at"
        where = f" in {shape_text(origin.shape)}" if origin.shape else ""
        where += f", {first} {shape_text(origin.position)}" if origin.position else ""
        culprit = step.op if step else _name(origin.node)
        culprit = f"The backward of `{culprit}`" if step or is_custom(origin.node) else culprit
        details = (
            f"{culprit} gave {nonfinite_text(origin.stats)}{where}{why and ': '}{why}. "
            f"{_inside(fault)}It reaches the gradient of {listed(dict.fromkeys(reached), most=3)}."
        )
        if step is None:
            cause = Cause("It first appears outside the traced steps, as in the `loss` function.")
        else:
            chain = tuple({x.step: x for item in path if (x := _link(item, step_of))}.values())
            second = _second_derivative(origin.node, step_of, chain)
            cause = second or replace(_cause(step, fault), chain=chain)
            if why and (zero := _zero_in_the_data(step, origin, parameters, record)):
                text, hint = explain_zero(zero, record)
                cause = replace(cause, text=f"{cause.text} {text}")
        found = finding(NONFINITE_GRADIENT(details, hint=hint), cause=cause)
        yield _placed(found, step, origin.node, fault)


def _zero_in_the_data(
    step: Step, gradient: NonfiniteGradient, parameters: dict[str, torch.Tensor], record: Record
) -> Zero | None:
    """Where the 0 under a root began, if an epsilon would only hide it."""
    x = step.operands[0]
    is_zero = x.stats is not None and x.stats.finite and x.stats.min == 0
    if step.op.rstrip("_") not in ("sqrt", "pow") or x.shape != gradient.shape or not is_zero:
        return None
    search = ZeroSearch(
        record, lambda y: parameters.get(y.name) if y.origin == "parameter" else None
    )
    zero = search.follow(x, gradient.position) if len(step.operands) == 1 else None
    return zero if zero and zero.kind in (ZeroKind.HELD, ZeroKind.ALL_IGNORED) else None


def _inside(fault: BackwardFault | None) -> str:
    """What the op inside a custom backward did, as a sentence and a space."""
    if fault is None or (step := fault.step) is None:
        return ""
    if isinstance(step, FunctionStep):
        return "A kernel wrote it there. " if step.raw else ""
    names = operand_names(step)
    there = listed(f"`{names[index]}` is {element_text(x)}" for index, x in fault.samples)
    if not there:
        bad = (name for name, x in zip(names, step.operands, strict=True) if x.is_nonfinite)
        there = listed(f"`{name}` held one already" for name in bad)
    return f"It came from `{step.op}` there{there and ', where '}{there}. "


def _cause(step: Step, fault: BackwardFault | None) -> Cause:
    for value in step.operands:
        if value.step is None and value.has_nan:
            return Cause(f"It came from the NaN in {outside_phrase(value)}.", None, value.origin)
    if fault is not None:
        applied = f" The function was called at {place(step.site)}." if step.site.file else ""
        return Cause(
            f"It first appears here, from a finite incoming gradient.{applied}", step.index
        )
    return Cause("It first appears here, from a finite incoming gradient.", step.index)


def _second_derivative(node: Node, step_of: StepOf, chain: tuple[Link, ...]) -> Cause | None:
    """For a node that `create_graph=True` made, the forward op that is differentiated again."""
    forward = node
    while (source := differentiated(forward)) is not None:
        forward = source
    if forward is node or (step := step_of(forward)) is None:
        return None
    first = tuple(link(step, x, "Differentiated more than once") for x in step.outputs[:1])
    order = "the second" if differentiated(node) is forward else "a higher"
    return Cause(
        f"It is in {order} derivative of {step_phrase(step)}.", step.index, "", first + chain
    )


def _why(step: Step | None, gradient: NonfiniteGradient) -> tuple[str, str]:
    if step is None or isinstance(step, FunctionStep):
        return "", ""
    why, hint = why_nonfinite(step)
    is_half = bool(step.outputs) and step.outputs[0].dtype == torch.float16
    if not why and is_half and only_overflows(step.op) and not gradient.stats.nan:
        return "it is beyond the range of float16", "Compute this part in float32 or bfloat16."
    return why, hint


def _error_findings(result: BackwardPass, step_of: StepOf, record: Record) -> Iterator[Finding]:
    if result.error is None:
        return
    if found := raising_difference(result.recomputations, BACKWARD_ERROR, result.error):
        yield found
        return
    step = None if result.running is None else step_of(result.running)
    fault = result.faults.get(result.running)
    violation = backward_error(result.error)
    message = violation.details
    cause = Cause()
    if step is not None and "inplace" in message and (writer := overwriter(step, record)):
        text = f"A tensor that it saved was overwritten at {step_phrase(writer)}."
        chain = tuple(link(writer, value, "Overwritten") for value in writer.outputs[:1])
        cause = Cause(text, writer.index, chain=chain, hint=_without_writing(writer))
    elif fault is not None and fault.failure is not None:
        cause = _inner_cause(*fault.failure)
    elif step is not None and is_custom(result.running) and BAD_RETURN.search(message):
        fault = BackwardFault(last_line(result.running))
        cause = Cause(hint=BAD_RETURN_HINT)
    elif step is not None:
        cause = _second_derivative(result.running, step_of, ()) or cause
        if "scaled_dot_product" in message and "not implemented" in message:
            cause = replace(
                cause, hint="Run it under `sdpa_kernel(SDPBackend.MATH)`, which has one."
            )
    yield _placed(finding(violation, cause=cause), step, result.running, fault)


def backward_error(error: BaseException) -> Violation:
    """The error's type and message, less torch's advice to detect anomalies."""
    message = shortened(message_of(error).partition(" Hint:")[0], 300).replace("`", "'")
    return BACKWARD_ERROR(f"{type(error).__name__}: {message}")


def _inner_cause(failure: Failure, tracer: Tracer) -> Cause:
    """An op inside a custom backward is held to the same rules as one in the forward pass."""
    found = explain(failure, tracer.record, tracer.flow)[0]
    if found.check == UNEXPLAINED.code:
        return Cause()
    return Cause(f"In its backward, `{found.op}` failed: {found.details}")


def _without_writing(writer: Step) -> str:
    if writer.kwargs.get("inplace"):
        return "Pass `inplace=False`."
    if any(x.origin == "parameter" for x in writer.operands[0].history()):
        return "Change the parameter only after the backward pass."
    if writer.op.endswith("_") and hasattr(torch.Tensor, writer.op[:-1]):
        return f"Use `{writer.op[:-1]}` in place of `{writer.op}`, or write to a `clone`."
    return "Write to a `clone`."


def overwriter(step: Step, record: Record) -> Step | None:
    """The first later step to write to this one's output or operands, or to a view of one."""
    saved = {*step.outputs, *step.operands}
    for later in record.steps[step.index + 1 :]:
        if isinstance(later, FunctionStep):
            if any(not saved.isdisjoint(x.history()) for x in later.overwritten):
                return later
            pairs = zip(later.returned, later.outputs, strict=True)
            saved.update(new for old, new in pairs if not saved.isdisjoint(old.history()))
        elif later.operands and not saved.isdisjoint(later.operands[0].history()):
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


def _name(node: Node) -> str:
    """`Root` for the node of that custom function, and `SqrtBackward0` for one of torch's."""
    return str(node.name().removesuffix("Backward") if is_custom(node) else node.name())


def _placed(found: Finding, step: Step | None, node: Node, fault: BackwardFault | None) -> Finding:
    found = at_step(found, step) if step else replace(found, op=_name(node) if node else "backward")
    return replace(found, site=fault.site) if fault and fault.site.file else found
