"""What stands where a tensor belongs, and where it came from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from tensorscope.checks.catalog import NOT_A_TENSOR, Violation
from tensorscope.checks.lineage.wording import link, outside_phrase, step_phrase
from tensorscope.checks.operands import Operand
from tensorscope.record.findings import Cause, Link
from tensorscope.record.notation import counted, listed, shortened
from tensorscope.record.steps import NOWHERE, ModuleCall, Record, Value
from tensorscope.torch_compat.nesting import first_tensor, mapped
from tensorscope.tracing.dataflow import Dataflow


@dataclass(frozen=True)
class NonTensorViolation(Violation):
    """A violation that keeps the object which is no tensor."""

    argument: object = None
    name: str = ""


@dataclass(frozen=True)
class Returned:
    """Stands for the result of a call, which was gone by the time the error was caught."""

    kind: str


def not_a_tensor(name: str, argument: object) -> NonTensorViolation:
    """The violation of `argument`, which the user's line calls `name`, with a hint for its type."""
    kind, hint = _kind(argument), ""
    found = f"of type {kind}"
    if argument is None:
        found = "None"
    elif isinstance(argument, torch.nn.utils.rnn.PackedSequence):
        hint = "Unpack it with `pad_packed_sequence`."
    elif isinstance(argument, list | tuple):
        found = f"a {kind} of {counted(len(argument), 'item')}"
        hint = _sequence_hint(name, argument)
    elif isinstance(argument, str):
        found = f"the string {shortened(repr(argument), 40)}".replace("`", "'")
    elif isinstance(argument, Mapping):
        keys = [repr(key) for key, item in argument.items() if isinstance(item, torch.Tensor)]
        hint = f"Take the tensor out of it, by the key {listed(keys, 'or')}." if keys else ""
    elif kind == "tuple":
        found = "a tuple"
        hint = f"Unpack it, or pass one item, as in `{name}[0]`."
    elif kind.endswith("ndarray"):
        hint = "Convert it with `torch.from_numpy`."
    return NonTensorViolation(
        NOT_A_TENSOR, f"`{name}` is {found}; expected a tensor.", (), hint, argument, name
    )


def _sequence_hint(name: str, items: list[Any] | tuple[Any, ...]) -> str:
    """A tuple is most often a module's results. A list is data, which `[0]` would cut short."""
    tensors = [x for x in items if isinstance(x, torch.Tensor | Operand)]
    if not tensors or tensors[0] is not items[0]:
        is_data = isinstance(items, list) and items and isinstance(items[0], int | float | list)
        return "Convert it with `torch.tensor`." if is_data else ""
    is_uniform = len(tensors) == len(items) > 1 and len({(x.ndim, x.dtype) for x in tensors}) == 1
    if isinstance(items, list) and is_uniform:
        return "If its items are the samples of a batch, join them with `torch.stack`."
    return f"Its first item is a tensor: unpack the {_kind(items)}, or pass `{name}[0]`."


def cause_of(violation: NonTensorViolation, record: Record, flow: Dataflow, now: int) -> Cause:
    """Where the object that is no tensor came from. A container goes by its first tensor.

    `now` is the number of steps that had run when the error was raised.
    """
    if violation.argument is None:
        return _missing_return(record, now)
    if isinstance(violation.argument, Returned):
        value = _just_returned(record, now)
    else:
        tensor = first_tensor(
            mapped(violation.argument, Operand, lambda x: x.tensor, objects=False)
        )
        value = None if tensor is None else flow.read(tensor)
    if value is None:
        return Cause()
    kind = _kind(violation.argument)
    if value.step is None:
        chain = (link(None, value, f"It came in a {kind}"),)
        return Cause(f"The {kind} holds {outside_phrase(value)}.", None, value.origin, chain)
    step = record.steps[value.step]
    text = f"The {kind} holds the result of {step_phrase(step, now)}."
    return Cause(text, step.index, "", (link(step, value, f"It was returned in a {kind}"),))


def _last_call(record: Record, now: int) -> ModuleCall | None:
    """The module that has returned since the last step, if one has."""
    calls = [call for call in record.calls if call.stop == now and not call.failed]
    return next((call for call in reversed(calls) if call.parent not in calls), None)


def _just_returned(record: Record, now: int) -> Value | None:
    if call := _last_call(record, now):
        return call.output
    outputs = record.steps[now - 1].outputs if now else ()
    return outputs[0] if len(outputs) > 1 else None


def _missing_return(record: Record, now: int) -> Cause:
    """None has no identity to follow, so only a module that has just returned is named."""
    call = _last_call(record, now)
    if call is None or call.output is not None:
        return Cause()
    return Cause(
        f"`{call.path}`, which ran just before, returned no tensor.",
        chain=(Link(None, "", call.path, NOWHERE, None, "", None, "It returned no tensor"),),
        hint=f"See whether `{call.kind}.forward` lacks a `return`.",
    )


def _kind(argument: object) -> str:
    """The results of `max` and its like are tuples of a class named after the op."""
    if isinstance(argument, Returned):
        return argument.kind
    kind = type(argument)
    return "tuple" if kind.__module__ == "torch.return_types" else kind.__name__
