"""How a call of a torch function is written in Python."""

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import numpy as np
import torch

from tensorscope.codegen.expressions import Code, ExpressionWriter
from tensorscope.extraction.statements import OpStatement, Variable
from tensorscope.torch_compat.custom_functions import is_function
from tensorscope.torch_compat.internals import operator_path
from tensorscope.torch_compat.nesting import Arguments

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "truediv": "/", "floordiv": "//"}
_OPERATORS |= {"mod": "%", "pow": "**", "matmul": "@", "and": "&", "or": "|", "xor": "^"}
_OPERATORS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_NAMESPACES = ("F", "torch", "torch.linalg", "torch.special", "torch.fft", "torch.sparse")


@dataclass(frozen=True)
class TorchCallWriter(ExpressionWriter):
    """Writes recorded calls as a person would: `x @ y`, `x.relu()`, `F.linear(x, weight)`."""

    name: Callable[[Variable], str]
    foreign: Callable[[Any], str]  # for whatever is neither data nor torch's own

    def torch_call(self, func: Any, arguments: Arguments) -> str:
        args, kwargs = arguments
        kwargs = _without_defaults(func, kwargs)
        name = str(getattr(func, "__name__", ""))
        if args and isinstance(args[0], Variable):
            subject = self.literal(args[0])
            if name in ("__get__", "__set__"):
                attribute = getattr(func.__self__, "fget", func.__self__).__name__
                return " = ".join([f"{subject}.{attribute}", *map(self.literal, args[1:])])
            if method := _method_name(func):
                short = None if kwargs else self._as_operator(method, subject, args[1:])
                return short or self.call(f"{subject}.{method}", *args[1:], **kwargs)
        kind = getattr(func, "__self__", func)
        callee = f"{self.foreign(kind)}.apply" if is_function(kind) else self.literal(func)
        return self.call(callee, *args, **kwargs)

    def statement(self, statement: OpStatement) -> str:
        """`y = x.relu()`, or `x.relu_()` where the op gives nothing new."""

        def target(result: object) -> object:
            if isinstance(result, tuple | list):
                return tuple(map(target, result))
            is_new = isinstance(result, Variable) and result not in statement.reads
            return result if is_new else Code("_")

        call = self.torch_call(statement.func, statement.arguments)
        if set(statement.makes) <= set(statement.reads):
            return call
        return self.assignment(target(statement.result), call)

    def other(self, item: Any) -> str:
        kind = type(item)
        if kind is Variable:
            return self.name(item)
        if isinstance(item, np.generic):
            return self.literal(item.item())
        if kind.__module__ == "torch.return_types":
            return self.call(f"torch.return_types.{kind.__name__}", tuple(item))
        if isinstance(item, tuple) and hasattr(kind, "_fields") and (path := torch_path(kind)):
            return self.call(path, *item)
        return (callable(item) and torch_path(item)) or self.foreign(item)

    def _as_operator(self, method: str, subject: str, args: tuple[Any, ...]) -> str | None:
        stem = method.strip("_") if method.startswith("__") else method
        if method in ("__getitem__", "__setitem__"):
            return " = ".join([f"{subject}[{self._index(args[0])}]", *map(self.literal, args[1:])])
        if not args:
            if method in ("__bool__", "__int__", "__float__", "__len__"):
                return f"{stem}({subject})"
            return {"neg": f"-{subject}", "invert": f"~{subject}"}.get(stem)
        if len(args) > 1 or not isinstance(args[0], Variable | int | float):
            return None  # given anything else, an operator fails in other words
        other: str = self.literal(args[0])
        if stem in _OPERATORS:
            return f"{subject} {_OPERATORS[stem]} {other}"
        if method.startswith("__r") and stem[1:] in _OPERATORS:
            other = f"({other})" if other.startswith("-") else other
            return f"{other} {_OPERATORS[stem[1:]]} {subject}"
        return None

    def _index(self, index: Any) -> str:
        if type(index) is tuple and len(index) > 1:
            return ", ".join(self._slice(x) for x in index)
        return self._slice(index)

    def _slice(self, item: Any) -> str:
        if type(item) is not slice:
            return self.literal(item)
        ends = (item.start, item.stop) if item.step is None else (item.start, item.stop, item.step)
        return ":".join("" if end is None else self.literal(end) for end in ends)


def torch_path(thing: Any) -> str | None:
    """The name under which torch offers a function or a class, as in `F.relu` or `nn.LSTM`."""
    name, home = getattr(thing, "__name__", None), str(getattr(thing, "__module__", ""))
    if not isinstance(name, str):
        return None
    if path := operator_path(thing):
        return path
    stems = (name, name.partition("_")[2], name.replace("_", ""), name.lstrip("_"))
    for space in (*_NAMESPACES, "nn", "nn.init", "torch.Tensor", home):
        for stem in stems:
            if getattr(_namespace(space), stem, None) is thing:
                return f"{space}.{stem}"
    return None


def _namespace(path: str) -> Any:
    if path == "torch.Tensor":
        return torch.Tensor
    path = {"F": "nn.functional"}.get(path, path)
    path = f"torch.{path}" if path.partition(".")[0] == "nn" else path
    return sys.modules.get(path) if path.partition(".")[0] == "torch" else None


@functools.lru_cache(maxsize=1024)
def _method_name(func: Any) -> str | None:
    """`__rtruediv__` is `__rdiv__` by its own account, and `__pow__` is `pow`."""
    own = str(getattr(func, "__name__", ""))
    names = (own, *dir(torch.Tensor))
    return next((x for x in names if getattr(torch.Tensor, x, None) is func), None)


def _without_defaults(func: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Torch's Python functions hand the tracer every keyword, given or not."""
    if not (kwargs and isinstance(func, FunctionType)):
        return kwargs
    defaults = {
        key: x.default
        for key, x in inspect.signature(func, follow_wrapped=False).parameters.items()
    }
    return {
        key: x
        for key, x in kwargs.items()
        if key not in defaults or type(x) is not type(defaults[key]) or x != defaults[key]
    }
