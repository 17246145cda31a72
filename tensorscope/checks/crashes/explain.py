"""Turns the error that ended a run into findings."""

import copy
import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeGuard

import torch

from tensorscope.checks import rules as rules
from tensorscope.checks.catalog import UNEXPLAINED, Violation
from tensorscope.checks.crashes import argument_errors
from tensorscope.checks.crashes.common_errors import common_refusal
from tensorscope.checks.crashes.kv_cache import through_cache
from tensorscope.checks.crashes.non_tensor_args import NonTensorViolation, cause_of
from tensorscope.checks.crashes.out_of_memory import is_out_of_memory, out_of_memory
from tensorscope.checks.crashes.property_checks import refused_property
from tensorscope.checks.crashes.shape_reads import misread_shape
from tensorscope.checks.crashes.size_checks import refused_size
from tensorscope.checks.crashes.unpacking import batch_for_arguments, with_unpacking
from tensorscope.checks.crashes.value_checks import refused_values
from tensorscope.checks.custom import user_code
from tensorscope.checks.device_asserts import fatal_error
from tensorscope.checks.guard import add_crash, guarded, is_check_crash
from tensorscope.checks.lineage.search import find_cause
from tensorscope.checks.located import at_step, finding
from tensorscope.checks.onnx_spec.exports import with_export_failure
from tensorscope.checks.operand_names import ArgumentNames, names_in_module_call, names_in_step
from tensorscope.checks.operands import Operand
from tensorscope.checks.registry import EVERY_OP, RULES, Call, apply, op_call, rules_for
from tensorscope.record.exceptions import message_of
from tensorscope.record.findings import Cause, Finding
from tensorscope.record.notation import dtype_text, listed, shortened
from tensorscope.record.steps import ModuleCall, Record, Step, Value
from tensorscope.torch_compat.export_errors import export_failure
from tensorscope.tracing.dataflow import Dataflow, describe
from tensorscope.tracing.failure import Failure
from tensorscope.tracing.ops import identify


def explain(failure: Failure, record: Record, flow: Dataflow) -> list[Finding]:
    """Say why a run raised. A check that crashes never hides the error.

    Args:
        failure: The error, with the step or call that raised it.
        record: The run's record, which gets a gap for each check that crashes.
        flow: The run's dataflow, while the failing call's tensors are still alive.

    Returns:
        At least one finding, whatever the error.
    """
    if is_check_crash(failure.error):
        raise copy.copy(failure.error) from failure.error  # the same one would count as the model's
    # Some rules read the grad mode or autocast.
    with guarded(record, "The explanation of the error"), failure.modes.entered():
        if failure.step is not None:
            crash = _explain_step(failure, failure.step, record, flow)
        else:
            crash = _explain_call(failure, record, flow)
        export = export_failure(failure.error)
        return with_export_failure(crash, export, record) if export else crash
    bare = finding(_unexplained(failure.error, []))
    if failure.step is not None:
        return [at_step(bare, failure.step)]
    return [replace(bare, module=failure.call.path if failure.call else "", site=failure.site)]


def _explain_step(failure: Failure, step: Step, record: Record, flow: Dataflow) -> list[Finding]:
    known = _known(failure, (step.args, step.kwargs), names_in_step(step, record.steps))
    call = op_call(step.func, failure.arguments, *known)
    if device_failure := _device_failure(failure, call, record, flow):
        findings = [at_step(device_failure, step)]
    else:
        violations = _apply_rules(call, record) or common_refusal(
            failure.error, call.all_operands()
        )
        if not (violations or step.operands):  # `torch._assert` is a step
            violations = _refused_in_python(failure, record, flow)
        findings = [at_step(x, step) for x in _findings(failure, call, violations, record, flow)]
    findings.sort(key=lambda found: found.cause.step is None)  # one bug can break several rules
    return findings if record.complete else [replace(found, step=None) for found in findings]


def _explain_call(failure: Failure, record: Record, flow: Dataflow) -> list[Finding]:
    """No op raised: it was a module's own check, torch's argument parser or plain Python."""
    module_call = failure.call
    builtin = module_call is not None and module_call.builtin and failure.raised_at != failure.site
    op = "" if builtin else argument_errors.attempted_op(failure)
    op = op or _functional_name(module_call, failure.target)
    templates = (module_call.args, module_call.kwargs) if module_call else ((), {})
    spelling = names_in_module_call(failure.site, module_call) if module_call and builtin else {}
    call = Call(op, *failure.arguments, *_known(failure, templates, spelling))
    module = module_call.path if module_call else ""
    if device_failure := _device_failure(failure, call, record, flow):
        return [replace(device_failure, op=op, module=module, site=failure.site)]

    wrong_argument: Violation | None
    if whole_batch := batch_for_arguments(failure):
        wrong_argument = whole_batch
    elif builtin:
        wrong_argument = argument_errors.in_module_call(failure, call.names)
    elif misread := misread_shape(failure.error, flow):
        op, wrong_argument = misread
    else:
        wrong_argument = argument_errors.in_expression(failure)
    violations = [wrong_argument] if wrong_argument else []
    if not wrong_argument and isinstance(failure.target, torch.nn.Module):
        call.module = failure.target
        violations = _apply_rules(call, record)
    violations = violations or _refused_in_python(failure, record, flow)
    findings = _findings(failure, call, violations, record, flow)
    return [replace(found, op=op, module=module, site=failure.site) for found in findings]


def _refused_in_python(failure: Failure, record: Record, flow: Dataflow) -> list[Violation]:
    error, message = failure.error, _quoted(failure.error)
    with guarded(record, "The reading of the check that raised"):
        if violation := (
            refused_size(error, message, flow)
            or refused_property(error, message, flow)
            or refused_values(error, message, record, flow)
        ):
            return [violation]
    return []


def _device_failure(failure: Failure, call: Call, record: Record, flow: Dataflow) -> Finding | None:
    """The call itself may be sound, and a rule that read its operands would fail in turn."""
    if is_out_of_memory(failure.error):
        return out_of_memory(failure.error, failure.step, call.all_operands(), record, flow)
    violation = fatal_error(failure.error)
    return None if violation is None else finding(violation)


def _findings(
    failure: Failure, call: Call, violations: list[Violation], record: Record, flow: Dataflow
) -> Iterator[Finding]:
    operands = call.all_operands()
    now = len(record.steps) if failure.step is None else failure.step.index
    for violation in violations or [_unexplained(failure.error, operands)]:
        if not record.complete:
            yield finding(violation, operands)
        elif isinstance(violation, NonTensorViolation):
            cause = Cause()
            with guarded(record, "The search for the cause"):
                cause = with_unpacking(cause_of(violation, record, flow, now), violation, failure)
            yield finding(violation, cause=cause)
        else:
            cause = find_cause(violation.suspects, record, failure.step, now)
            with guarded(record, "The search for the cause"):
                cause = through_cache(cause, violation.suspects, failure.error, record, flow)
            yield finding(violation, operands, cause)


def _known(
    failure: Failure, templates: Any, spelling: ArgumentNames
) -> tuple[Callable[[torch.Tensor], Value], ArgumentNames]:
    """The values and names that the record has for the live arguments."""
    pairs = list(_paired(templates, failure.arguments))
    values = {id(live): template for template, live in pairs if isinstance(template, Value)}
    names = {id(live): spelling[id(x)] for x, live in pairs if id(x) in spelling}
    if failure.step is None:  # the arguments may be the model's own inputs, which have names
        names = {key: value.name for key, value in values.items() if value.name} | names
    return lambda tensor: values.get(id(tensor)) or describe(tensor), names


def _paired(template: Any, live: Any) -> Iterator[tuple[Any, Any]]:
    yield template, live
    if isinstance(template, list | tuple) and isinstance(live, list | tuple):
        for pair in zip(template, live, strict=False):
            yield from _paired(*pair)
    elif isinstance(template, dict) and isinstance(live, dict):
        for key in template.keys() & live.keys():
            yield from _paired(template[key], live[key])


def _apply_rules(call: Call, record: Record) -> list[Violation]:
    violations: list[Violation] = []
    for function in rules_for(call):
        if code := user_code(function):
            try:
                violations += apply(function, call) or []
            except Exception as error:  # the user's own bug, which must not fail their tests
                add_crash(record, f"Your rule {code}", error)
        else:
            with guarded(record, f"A rule for {call.op}"):
                violations += apply(function, call) or []
    for function in RULES[EVERY_OP] if call.module is None else ():
        with guarded(record, f"A rule for {call.op}"):
            violations += function(call.op, call.all_operands())
    return violations


def _unexplained(error: BaseException, operands: list[Operand]) -> Violation:
    described = [f"{operand.is_shape} {dtype_text(operand.dtype)}" for operand in operands]
    return UNEXPLAINED(f"{_quoted(error)} {listed(described)}." if described else _quoted(error))


def _quoted(error: BaseException) -> str:
    """The error's type and message, as one sentence."""
    lines = message_of(error).strip().splitlines() or [""]
    # TorchScript puts a whole traceback in the message, and the reason last.
    message = lines[-1] if "TorchScript" in lines[0] else " ".join(lines)
    text = shortened(f"{type(error).__name__}: {message}", 400).replace("`", "'")
    return f"{text.rstrip(': .')}."


def _functional_name(call: ModuleCall | None, target: object) -> str:
    """The op that one of torch's modules stands for, as `batch_norm` for a BatchNorm2d; else ""."""
    if call is None or not call.kind:
        return identify(target).name if _is_torchs_function(target) else ""
    if not call.builtin:
        return ""
    if isinstance(target, torch.nn.MultiheadAttention):
        return "multi_head_attention_forward"
    if isinstance(target, torch.nn.RNNBase):
        return target.mode.lower()
    if isinstance(target, torch.nn.RNNCell):
        return f"rnn_{target.nonlinearity}_cell"
    names = [*dir(torch.nn.functional), "lstm_cell", "gru_cell"]
    functions = {name.replace("_", ""): name for name in names if name.islower()}
    kinds = (x.__name__ for x in type(target).__mro__ if x.__module__.startswith("torch."))
    plain = next(kinds).lower().removeprefix("lazy").replace("bce", "binarycrossentropy")
    spellings = (plain, re.sub(r"\dd$|loss$", "", plain))
    return next((functions[x] for x in spellings if x in functions), "")


def _is_torchs_function(target: object) -> TypeGuard[Callable[..., Any]]:
    owner = getattr(target, "__objclass__", target)  # a method of Tensor has no module
    return inspect.isroutine(target) and str(owner.__module__).partition(".")[0] == "torch"
