"""Finds the unpacking that made a non-tensor, or the one that a batch of inputs lacked."""

import ast
import inspect
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from tensorscope.checks.crashes.non_tensor_args import NonTensorViolation, not_a_tensor
from tensorscope.checks.crashes.variables import UNKNOWN, Activation, Binding, innermost
from tensorscope.checks.operand_names import text
from tensorscope.record.exceptions import message_of
from tensorscope.record.findings import Cause, Link
from tensorscope.record.notation import listed
from tensorscope.tracing.failure import Failure
from tensorscope.tracing.sites import is_users
from tensorscope.tracing.source import place

_KEYS = "Unpacking a dict, such as a model's output, gives its keys. Take each item by its name."


def batch_for_arguments(failure: Failure) -> NonTensorViolation | None:
    """A call that lacks arguments because they came in one dict, as in `model(batch)`."""
    args, error = failure.arguments[0], failure.error
    if not (isinstance(error, TypeError) and len(args) == 1 and isinstance(args[0], Mapping)):
        return None
    missing = message_of(error).partition("required positional argument")[2]
    names = _parameters(failure.target)
    if names and names[0] in args[0] and any(repr(key) in missing for key in args[0]):
        return not_a_tensor(names[0], args[0])
    return None


def with_unpacking(cause: Cause, violation: NonTensorViolation, failure: Failure) -> Cause:
    """The cause, with what the frames show of how the non-tensor was unpacked or passed whole."""
    frame, argument = innermost(failure.error), violation.argument
    frames = [x for x in frame.outwards() if is_users(x.site.file)] if frame else []
    if isinstance(argument, Mapping) and (whole := _passed_whole(argument, frames, failure)):
        return replace(cause, text=whole[0], hint=whole[1])
    for frame in frames:
        if isinstance(argument, str) and (starred := _starred_mapping(argument, frame)):
            effect = f"`*{starred}` unpacked the keys of `{starred}`"
            return _at(frame, frame.site.line, effect, f"For its values, pass `**{starred}`.")
        if isinstance(argument, str) and (looped := _looped_mapping(argument, frame)):
            effect = f"The loop over `{looped}` gave its keys"
            return _at(frame, frame.site.line, effect, f"Loop over `{looped}.items()`.")
        for name in _names_of(violation, frame):
            binding = frame.binding(name)
            if binding is not None and binding.position is not None:
                return _unpacked(name, argument, binding, frame, cause)
    return cause


def _unpacked(name: str, argument: Any, binding: Binding, frame: Activation, cause: Cause) -> Cause:
    source, whole = text(binding.source), frame.value(binding.source)
    of = f"{'an item of ' * binding.is_loop}`{source}`"
    effect = f"`{name}` was unpacked from {of}"
    if cause.step is not None or cause.origin:
        return replace(cause, text=f"{cause.text} {_at(frame, binding.line, effect).text}")
    may_be_key = whole is UNKNOWN or binding.is_loop or isinstance(whole, Mapping)
    hint = _KEYS if isinstance(argument, str) and argument.isidentifier() and may_be_key else ""
    return _at(frame, binding.line, effect, hint)


def _at(frame: Activation, line: int, effect: str, hint: str = "") -> Cause:
    site = replace(frame.site, line=line, code=None, offset=0)
    link = Link(None, "", "", site, None, "", None, effect.replace("`", ""))
    return Cause(f"{effect} at {place(site)}.", chain=(link,), hint=hint)


def _names_of(violation: NonTensorViolation, frame: Activation) -> Iterator[str]:
    """The variables in the running expression that hold it. Any None is the same object."""
    for node in ast.walk(frame.running) if frame.running else ():
        is_it = isinstance(node, ast.Name) and frame.value(node) is violation.argument
        if (
            isinstance(node, ast.Name)
            and is_it
            and (violation.argument is not None or node.id == violation.name)
        ):
            yield node.id


def _starred_mapping(key: str, frame: Activation) -> str:
    args = frame.running.args if isinstance(frame.running, ast.Call) else []
    for source in (x.value for x in args if isinstance(x, ast.Starred)):
        if isinstance(mapping := frame.value(source), Mapping) and key in mapping:
            return text(source)
    return ""


def _looped_mapping(key: str, frame: Activation) -> str:
    """As in `[x.to(device) for x in batch]`, or a `for` statement."""
    statements = frame.statements()
    inside = ast.walk(statements[0]) if statements else ()
    for loop in (*inside, *statements):
        if isinstance(loop, ast.comprehension | ast.For) and isinstance(loop.target, ast.Name):
            held = (x.value(loop.iter) for x in (frame, frame.caller) if x)  # it has its own frame
            is_keys = any(isinstance(x, Mapping) and key in x for x in held)
            if is_keys and frame.value(loop.target) is key:
                return text(loop.iter)
    return ""


def _passed_whole(
    batch: Mapping[Any, Any], frames: list[Activation], failure: Failure
) -> tuple[str, str] | None:
    """The cause and the hint, if the batch went to a function that takes its keys as arguments."""
    takers = [x for x in frames if _takes_keys(x, batch)]
    if not takers and not batch_for_arguments(failure):
        return None
    outer = list(takers[-1].outwards())[1:] if takers else frames
    calls = ((x, x.running) for x in outer if x.site.own is x.site)
    names = (
        text(node)
        for frame, call in calls
        if isinstance(call, ast.Call)
        for node in (*call.args, *(x.value for x in call.keywords))
        if frame.value(node) is batch
    )
    name = next(names, "batch")
    keys = listed((f"`{key}`" for key in batch), most=4)
    return (
        f"The whole {type(batch).__name__}, with {keys}, was passed as one argument.",
        f"Its keys are the names of arguments: pass `**{name}`.",
    )


def _takes_keys(frame: Activation, batch: Mapping[Any, Any]) -> bool:
    """`generate` names none of a tokenizer's keys, and takes them all in `**kwargs`."""
    variables, code = frame.frame.f_locals, frame.frame.f_code
    holders = [name for name in frame.parameters if variables.get(name) is batch]
    if not holders or holders == ["self"]:
        return False
    if code.co_flags & inspect.CO_VARKEYWORDS:
        return holders[0] in batch or (frame.site.in_library and "input_ids" in batch)
    return bool(batch) and set(batch) <= set(frame.parameters)


def _parameters(target: Any) -> list[str]:
    try:
        function = target.forward if isinstance(target, torch.nn.Module) else target
        return list(inspect.signature(function).parameters)
    except (TypeError, ValueError):  # builtins and TorchScript have no signature
        return []
