"""Users' own ONNX operators."""

from collections.abc import Callable
from typing import Any, TypeVar

from tensorscope.onnx.lowering.user_operators import user_operator

_Writer = TypeVar("_Writer", bound=Callable[..., Any])


def operator(
    *op_types: str, domain: str = "", since: int | None = None, until: int | None = None
) -> Callable[[_Writer], _Writer]:
    """Register a function that writes an ONNX operator as PyTorch.

    The function takes the node and then the node's inputs, None for an absent one. It returns an
    expression, or a tuple with one for each output. Where two functions apply, the later one wins,
    and yours wins over a built-in one.

    Args:
        *op_types: The names of the operators that it writes.
        domain: Their domain. The default is the standard's.
        since: The first opset of that domain that it is right for.
        until: The last such opset.

    Returns:
        A decorator, which returns the function unchanged.

    Raises:
        UsageError: If no operator is named.

    >>> @ts.operator("ScaledTanh", domain="my.ops")
    ... def scaled_tanh(node, x):
    ...     return f"{x}.tanh() * {node.literal(node['scale'])}"
    """
    return user_operator(op_types, domain, since, until)
