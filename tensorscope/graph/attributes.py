"""A step's arguments that are not tensors, under the names that torch gives them."""

import functools
import inspect
import typing
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch.fx.operator_schemas import get_signature_for_torch_op

from tensorscope.record.graph import Attribute
from tensorscope.record.steps import Opaque, Step, Value
from tensorscope.tracing.ops import args_as_written

_LISTS = (tuple, list, torch.Size)
_NUMBERS = (bool, int, float, complex)
# Python parses these itself, so no schema has their names.
_NO_SCHEMA: dict[str, tuple[str, ...]] = {
    "getitem": ("input", "index"),
    "setitem": ("input", "index", "value"),
}
_NO_SCHEMA |= dict.fromkeys(("tensor", "as_tensor"), ("data",))
_NAMED_BY_TYPE = {torch.dtype: "dtype", torch.device: "device"}


class _ArgumentNames(NamedTuple):
    names: tuple[str, ...]
    gathers: bool = False  # the last name takes all that is left, as in `view(2, 3)`


def attributes_of(step: Step) -> dict[str, Attribute]:
    """`x.transpose(1, 2)` has `{"dim0": 1, "dim1": 2}`."""
    pairs: list[tuple[str, Any]] = []
    if any(type(x) is not Value for x in step.args):
        args = args_as_written(step)
        names, gathers = _argument_names(step.func, step.op, tuple(map(type, args)))
        if gathers:
            args = (*args[: len(names) - 1], args[len(names) - 1 :])
        pairs += zip(names, args, strict=True)
    pairs += step.kwargs.items()
    return {name: _typed(x) for name, x in pairs if not (name[:1] == "_" or _is_tensors(x))}


def _is_tensors(argument: object) -> bool:
    if isinstance(argument, _LISTS) and argument:
        return all(type(x) is Value for x in argument)
    return type(argument) is Value


def _typed(argument: object) -> Attribute:
    match argument:
        case None | bool() | int() | float() | str():
            return argument
        case tuple() | list():
            return tuple(map(_typed, argument))
        case dict():
            return tuple((str(key), _typed(x)) for key, x in argument.items())
        case slice(start=start, stop=stop, step=step):
            ends = (start, stop) if step is None else (start, stop, step)
            return ":".join("" if end is None else str(_typed(end)) for end in ends)
        case Value():
            return "<tensor>"
        case Opaque(kind):
            return f"<{kind}>"
    return "..." if argument is ... else str(argument).removeprefix("torch.")


@functools.lru_cache(maxsize=4096)
def _argument_names(func: Callable[..., Any], op: str, types: tuple[type, ...]) -> _ArgumentNames:
    if op in _NO_SCHEMA and len(types) == len(_NO_SCHEMA[op]):
        return _ArgumentNames(_NO_SCHEMA[op])
    if op == "to" and types[1:2] == (str,):
        types = (types[0], torch.device, *types[2:])
    for signature in _signatures(func, op):
        if naming := _fit(signature, types, typed=not _has_own_names(func)):
            return naming
    return _ArgumentNames(
        tuple(_NAMED_BY_TYPE.get(x, f"arg{index}") for index, x in enumerate(types))
    )


def _has_own_names(func: Callable[..., Any]) -> bool:
    """Not an operator's method, and not a dispatcher that takes only `*args`."""
    if not isinstance(func, FunctionType) or func.__name__.startswith("__"):
        return False
    if not isinstance(inspect.unwrap(func), FunctionType):  # `x ** 2` is a builtin in a wrapper
        return False
    return next(iter(inspect.signature(func).parameters), "") != "args"


def _signatures(func: Callable[..., Any], op: str) -> Sequence[inspect.Signature]:
    if _has_own_names(func):
        return [inspect.signature(func)]
    own = str(getattr(func, "__name__", op))
    for target in (func, *(getattr(torch.ops.aten, name, None) for name in (op, own))):
        try:
            if signatures := target and get_signature_for_torch_op(target):
                return list(signatures)
        except Exception:  # fx cannot spell every schema's types
            continue
    return []


def _fit(
    signature: inspect.Signature, types: tuple[type, ...], typed: bool
) -> _ArgumentNames | None:
    """The names, if this overload takes such positional arguments."""
    parameters = [x for x in signature.parameters.values() if x.kind <= x.VAR_POSITIONAL]
    names: list[str] = []
    for index, (parameter, given) in enumerate(zip(parameters, types, strict=False)):
        names.append(parameter.name)
        wanted = _accepted(parameter.annotation) if typed else (given,)
        is_last = index == len(parameters) - 1
        if parameter.kind is parameter.VAR_POSITIONAL or (is_last and typed and list in wanted):
            if given not in _LISTS:
                return _ArgumentNames(tuple(names), gathers=True)
        elif given not in wanted and object not in wanted:
            return None
    return _ArgumentNames(tuple(names)) if len(names) == len(types) else None


def _accepted(annotation: Any) -> tuple[type, ...]:
    """The types in a step's arguments that can stand for a type in a schema."""
    if typing.get_origin(annotation) is list:
        return (*_LISTS, int)
    if options := typing.get_args(annotation):
        return tuple(kind for option in options for kind in _accepted(option))
    if annotation is torch.Tensor or getattr(annotation, "__name__", "") == "Number":
        return (Value, *_NUMBERS)
    if annotation is int:
        return (int, Value)
    if annotation is float:
        return (float, int, Value)
    return (annotation,) if annotation in (bool, str, type(None), torch.device) else (object,)
