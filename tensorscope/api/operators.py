"""Users' own ONNX operators."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from tensorscope.errors import LoadError, UsageError
from tensorscope.onnx.lowering import registry
from tensorscope.onnx.lowering.node import OpNode, RefusalError
from tensorscope.onnx.lowering.symbols import Symbol

_Writer = TypeVar("_Writer", bound=Callable[..., Any])

_CONTRACT = (
    "It writes code and is given no tensors: return text such as f'{x}.relu()', or "
    "node.call(function, x)."
)


def operator(
    *op_types: str, domain: str = "", since: int | None = None, until: int | None = None
) -> Callable[[_Writer], _Writer]:
    """Register a function that writes an ONNX operator as PyTorch.

    It takes the node and then the node's inputs, None for an absent one, and returns an
    expression, or a tuple with one for each output. `since` and `until` are the first and last
    opset that it is right for. Where two functions apply, the later one wins.

    >>> @ts.operator("ScaledTanh", domain="my.ops")
    ... def scaled_tanh(node, x):
    ...     return f"{x}.tanh() * {node.literal(node['scale'])}"
    """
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
            raise LoadError(f"{subject} raised {error!r}. {_CONTRACT}") from error
        for result in results if isinstance(results, tuple | list) else [results]:
            if not isinstance(result, str | Symbol | None):
                raise LoadError(f"{subject} returned a {type(result).__name__}. {_CONTRACT}")
        return results

    return guarded
