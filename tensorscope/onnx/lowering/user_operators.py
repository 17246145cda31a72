"""Registers a user's operator function, and holds it to the contract of `ts.operator`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from tensorscope.errors import LoadError, UsageError
from tensorscope.onnx.lowering import registry
from tensorscope.onnx.lowering.node import OpNode, RefusalError
from tensorscope.onnx.lowering.symbols import Symbol
from tensorscope.record.exceptions import message_of

_Writer = TypeVar("_Writer", bound=Callable[..., Any])
_CONTRACT = (
    "It writes code and is given no tensors: return text such as f'{x}.relu()', or "
    "node.call(function, x)."
)


def user_operator(
    op_types: tuple[str, ...], domain: str, since: int | None, until: int | None
) -> Callable[[_Writer], _Writer]:
    if not op_types or not all(isinstance(op_type, str) for op_type in op_types):
        raise UsageError('Name the operator, as in @ts.operator("Swish", domain="my.ops").')

    def register(write: _Writer) -> _Writer:
        registry.operator(*op_types, domain=domain, since=since, until=until)(_guarded(write))
        return write

    return register


def _guarded(write: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(write)
    def guarded(node: OpNode, *inputs: Symbol | None) -> Any:
        subject = f"The function for {node.op_type}"
        try:
            results = write(node, *inputs)
        except RefusalError:
            raise
        except Exception as error:
            raised = f"{type(error).__name__}({message_of(error)!r})"
            raise LoadError(f"{subject} raised {raised}. {_CONTRACT}") from error
        for result in results if isinstance(results, tuple | list) else [results]:
            if not isinstance(result, str | Symbol | None):
                raise LoadError(f"{subject} returned a {type(result).__name__}. {_CONTRACT}")
        return results

    return guarded
