"""Which steps show a finding, and how their script has to fail."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from tensorscope.checks.device_asserts import OutOfRangeError
from tensorscope.checks.expectations import EXPECTED_FINITE
from tensorscope.checks.failed_backward.stale_graphs import GRAPH_REUSED
from tensorscope.checks.gradients import BACKWARD_ERROR, NONFINITE_GRADIENT, overwriter
from tensorscope.checks.numerics.wording import ABSORBED, NONFINITE, NONFINITE_SOURCE
from tensorscope.checks.recomputation import WHEN_RECOMPUTED
from tensorscope.checks.silent.gradient_cuts import GRADIENT_CUT
from tensorscope.codegen.output_folder import GeneratedFiles
from tensorscope.errors import UsageError
from tensorscope.extraction.regions import ancestors
from tensorscope.extraction.reproducing import failure_cases
from tensorscope.extraction.reproducing.script import write_script
from tensorscope.extraction.statements import outside
from tensorscope.record.exceptions import exception_chain, message_of
from tensorscope.record.findings import Finding
from tensorscope.record.function_steps import FunctionStep
from tensorscope.record.op_traits import UNINITIALISED
from tensorscope.record.steps import Record, Step
from tensorscope.replay.replayer import Replayer
from tensorscope.torch_compat.nesting import mapped
from tensorscope.tracing.observer import writes_in_place

MAX_LINES = 39
_STEP_COUNTS = (12, 6, 2, 0)  # how many steps before the failing one to try for
_NONFINITE = {check.code for check in (NONFINITE, NONFINITE_SOURCE, ABSORBED, EXPECTED_FINITE)}
_BACKWARD = {NONFINITE_GRADIENT.code, BACKWARD_ERROR.code}
_OF_THE_GRAPH = {GRAPH_REUSED.code, GRADIENT_CUT.code}


@dataclass(frozen=True)
class Reproducer:
    """A script with its tensors, and how it has to fail."""

    files: GeneratedFiles
    failure: re.Pattern[str]  # for what it writes to stderr


def can_be_reproduced(found: Finding, crashes: Sequence[Finding]) -> bool:
    """Whether it is an error that was raised, or a NaN or inf."""
    is_crash = any((found.check, found.details) == (x.check, x.details) for x in crashes)
    return is_crash or (found.check in _NONFINITE | _BACKWARD and found.step is not None)


def plan(replayer: Replayer, found: Finding, error: BaseException | None) -> Reproducer:
    """With as many of the steps from the cause on as fit."""
    for most in _STEP_COUNTS:
        reproducer = _attempt(replayer, found, error, most)
        if reproducer.files.source.count("\n") <= MAX_LINES:
            break
    return reproducer


def _attempt(
    replayer: Replayer, found: Finding, error: BaseException | None, most: int
) -> Reproducer:
    record = replayer.record
    step = None if found.step is None else record.steps[found.step]
    if found.check in _OF_THE_GRAPH:  # they point at the cause, and the backward pass raised
        step = record.steps[-1]
    chain = sorted({link.step for link in found.cause.chain if link.step is not None})
    if step is not None and (found.check in _BACKWARD or _is_backward(step)):
        return _backward(replayer, found, step, error)
    if step is not None and found.check in _NONFINITE:
        return _nonfinite(replayer, found, step, chain, most)

    assert error is not None
    before = _first_and_last([x for x in chain if step is None or x < step.index], most)
    before = _through_functions(before, record.steps[: step.index if step else None])
    last = replayer.tape.segments[-1].call if replayer.tape.segments else None
    if step is not None:
        if writes_in_place(step) and step.operands and most:  # it may be refused for being a view
            before += sorted(ancestors(record, step.operands[:1], ()))[-2:]
        case = failure_cases.raising_op(replayer, before, step.index)
    elif last is not None and last.failed and last.stop == len(record.steps):
        case = failure_cases.raising_code(replayer, before, last)
    else:
        case = failure_cases.raising_body(error)
    if isinstance(error, OutOfRangeError):
        failure = re.compile("(Index|Runtime)Error: ")
        return Reproducer(write_script(_on_the_cpu(case), found), failure)
    # The model, or TorchScript, may have wrapped the op's error in its own.
    failure = re.compile("|".join(map(_error_pattern, exception_chain(error, explicit=True))))
    return Reproducer(write_script(case, found), failure)


def _on_the_cpu(case: failure_cases.FailureCase) -> failure_cases.FailureCase:
    """Untraced, a GPU would report this late and vaguely. The CPU says what is wrong."""

    def moved(item: torch.device | str) -> object:
        return "cpu" if str(item).startswith("cuda") else item

    for variable in outside(case.statements):
        assert variable.captured is not None
        variable.captured = replace(variable.captured, tensor=variable.captured.tensor.cpu())
    for statement in case.statements:
        statement.arguments = mapped(statement.arguments, (torch.device, str), moved, objects=False)
        if statement.step.op == "cuda":
            statement.func, statement.arguments = torch.Tensor.cpu, (statement.arguments[0][:1], {})
    return case


def _nonfinite(
    replayer: Replayer, found: Finding, step: Step, chain: list[int], most: int
) -> Reproducer:
    """A mask that has a part in it is made on the spot. Old memory cannot be, so it is data."""
    steps = replayer.record.steps
    is_computed = step.op not in UNINITIALISED and any(x.is_nonfinite for x in step.outputs)
    if found.check == NONFINITE.code and (_is_raw(step) or not (chain or is_computed)):
        raise UsageError(
            f"No traced op gave this NaN or inf, so no script can show it. {found.cause.text}"
        )
    first = step.index if found.cause.step is None else found.cause.step
    onwards = [x for x in (first, *chain) if x >= first and steps[x].op not in UNINITIALISED]
    masks = (
        [] if found.cause.origin else _nonfinite_ancestors(replayer.record, steps[first], most // 3)
    )
    case = failure_cases.nonfinite_op(replayer, {*masks, *onwards}, first)
    assert case.nonfinite is not None
    stats = case.nonfinite[1]
    nan, inf = (r"[1-9]\d*" if count else "0" for count in (stats.nan, stats.inf))
    failure = re.compile(f"AssertionError: .* gave {nan} NaN and {inf} inf")
    return Reproducer(write_script(case, found), failure)


def _backward(
    replayer: Replayer, found: Finding, step: Step, error: BaseException | None
) -> Reproducer:
    record, loss = replayer.record, None
    if WHEN_RECOMPUTED in found.details:
        raise UsageError("A recomputation differs by the model's own state, which no script has.")
    raised = found.details if found.check == BACKWARD_ERROR.code else ""
    if raised and error is not None:  # the user's own pass
        raised = f"{type(error).__name__}: {message_of(error)}"
    if _is_backward(step):
        loss = step.operands[0]
        step, error = failure_cases.first_backward_fault(replayer, loss)
        raised = f"{type(error).__name__}: {message_of(error)}" if error else ""
    steps = {step.index}
    if raised and (writer := overwriter(step, record)):
        steps |= {writer.index, *ancestors(record, writer.operands[:1], range(step.index + 1))}
    script = write_script(failure_cases.backward_of(replayer, steps, step.index, loss), found)
    # The rest of autograd's message counts writes and names nodes, and a part has fewer of those.
    failure = re.escape(raised[:80]).replace("'", ".") or "AssertionError: the backward of"
    return Reproducer(script, re.compile(failure))


def _is_backward(step: Step) -> bool:
    """The user's own pass. If it refused its arguments, it is an op like any other."""
    return step.op == "backward" and step.operands[0].numel == 1 and step.call is None


def _through_functions(chosen: list[int], steps: Sequence[Step]) -> list[int]:
    """With each custom function that hands on one of their results. What a kernel wrote is data."""
    kept = {index for index in chosen if not _is_raw(steps[index])}
    for step in steps[min(kept, default=len(steps)) :]:
        is_plain = isinstance(step, FunctionStep) and not step.raw
        if is_plain and any(x.step in kept for x in step.operands[-len(step.outputs) :]):
            kept.add(step.index)
    return sorted(kept)


def _is_raw(step: Step) -> bool:
    return isinstance(step, FunctionStep) and bool(step.raw)


def _first_and_last(steps: list[int], most: int) -> list[int]:
    """The cause and the failure are at the two ends. What lies between only hands a value on."""
    head = (most + 1) // 2
    return steps if len(steps) <= most else steps[:head] + steps[len(steps) - most + head :]


def _nonfinite_ancestors(record: Record, step: Step, most: int) -> list[int]:
    found = [step]
    for later in found:  # grows as it goes
        for value in later.operands:
            if (
                value.step is not None
                and value.stats
                and not value.stats.finite
                and len(found) <= most
            ):
                found.append(record.steps[value.step])
    return [x.index for x in found if x.op not in UNINITIALISED]


def _error_pattern(error: BaseException) -> str:
    """Its type and its message, but for addresses and for where a function was defined."""
    message = re.escape(re.sub(r"^[\w.<>]*\.(?=\w+\(\))", "", message_of(error).strip()))
    message = re.sub("0x[0-9a-f]+", r"\\w+", message)
    return rf"\b{re.escape(type(error).__name__)}:? ?[\w.<>]*{message}"
