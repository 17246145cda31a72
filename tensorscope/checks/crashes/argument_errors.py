"""Explains a tuple or None where a tensor belongs. Such a call fails before it becomes an op."""

import ast
import inspect
import re
from collections.abc import Mapping

import numpy as np
import torch

from tensorscope.checks.catalog import NOT_A_TENSOR, Violation
from tensorscope.checks.crashes.non_tensor_args import Returned, not_a_tensor
from tensorscope.checks.crashes.variables import UNKNOWN, innermost
from tensorscope.checks.operand_names import text
from tensorscope.checks.rules.joining import TENSOR_LIST
from tensorscope.record.exceptions import message_of
from tensorscope.tracing.failure import Failure
from tensorscope.tracing.source import expression

_OPERATORS: dict[type[ast.operator], str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.MatMult: "matmul",
    ast.Pow: "pow",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "remainder",
    ast.BitAnd: "bitwise_and",
    ast.BitOr: "bitwise_or",
}
_NON_TENSOR = r"(?P<kind>NoneType|tuple|list|str|\w*[dD]ict|numpy\.ndarray|\w*Output\w*|Batch\w+)"
_STAND_INS = (type(None), tuple, list, str, Mapping, np.ndarray)
_ARGUMENT = re.compile(
    rf"argument '(?P<key>\w+)'(?: \(position (?P<at>\d+)\))? must be Tensor, not {_NON_TENSOR}"
)
_FIRST_ARGUMENT = re.compile(rf"invalid combination of arguments - got \({_NON_TENSOR}")
_ELEMENT = re.compile(
    rf"expected Tensor as element (?P<item>\d+) in argument (?P<at>\d+), but got {_NON_TENSOR}"
)
_LEFT = re.compile(
    rf"'{_NON_TENSOR}' and '(Tensor|Parameter)'|concatenate (?P<same>tuple|list) \(not \"Tensor"
)
_SUBSCRIPTED = re.compile(r"(tuple|list) indices must be .*, not tuple")
_NO_LIST = re.compile(r"(cat|concat|stack)\(\).*(tuple of Tensors, not Tensor|got \(Tensor)")
_RIGHT = re.compile(rf"'(Tensor|Parameter)' and '{_NON_TENSOR}'")


def in_module_call(failure: Failure, names: Mapping[int, str]) -> Violation | None:
    """An argument of one of torch's modules that its signature says must be a tensor."""
    if not isinstance(failure.error, TypeError | AttributeError):
        return None
    args, kwargs = failure.arguments
    try:
        bound = inspect.signature(getattr(failure.target, "forward")).bind(*args, **kwargs)  # noqa: B009
    except (TypeError, ValueError):  # the wrong number of arguments, or TorchScript
        return None
    for name, argument in bound.arguments.items():
        wanted = bound.signature.parameters[name].annotation in (torch.Tensor, "Tensor")
        if wanted and not isinstance(argument, torch.Tensor):
            return not_a_tensor(names.get(id(argument), name), argument)
    return None


def in_expression(failure: Failure) -> Violation | None:
    """The part of the user's failing expression that torch's or Python's message points at."""
    error, node = failure.error, expression(failure.raised_at)
    if misused := _used_as_tensor(error):
        return not_a_tensor(text(misused[0].value), misused[1])
    if isinstance(node, ast.Call) and node.args and _NO_LIST.match(message_of(error)):
        details = f"`{text(node.args[0])}` is a single tensor; expected a list or tuple of them."
        return TENSOR_LIST(details, hint="Put the tensors in one list, as in `[a, b]`.")
    if not isinstance(error, TypeError) or not (found := _offending_node(node, message_of(error))):
        return None
    offender, kind = found
    if isinstance(offender, ast.Constant):
        return NOT_A_TENSOR(f"An operand is {text(offender)}; expected a tensor.")
    frame = innermost(error)
    is_held = not isinstance(offender, ast.Tuple | ast.List | ast.Call)
    if frame and is_held and (held := frame.value(offender)) is not UNKNOWN:
        return not_a_tensor(text(offender), held)
    if kind == "NoneType":
        return not_a_tensor(text(offender), None)
    if isinstance(offender, ast.Call):
        return not_a_tensor(text(offender), Returned(kind))
    return NOT_A_TENSOR(f"`{text(offender)}` is of type {kind}; expected a tensor.")


def attempted_op(failure: Failure) -> str:
    """The op that the user's expression was about to be, or "" if it was none."""
    error, frame = failure.error, innermost(failure.error)
    if misused := _used_as_tensor(error):
        return misused[0].attr if isinstance(misused[0], ast.Attribute) else "getitem"
    match expression(failure.raised_at):
        case ast.Subscript() if _SUBSCRIPTED.match(message_of(error)):
            return "getitem"
        case ast.BinOp(op=operator) if re.search("Tensor|Parameter", message_of(error)):
            return _OPERATORS.get(type(operator), "")
        case ast.AugAssign(op=operator) if (
            "Tensor" in message_of(error) and type(operator) in _OPERATORS
        ):
            return _OPERATORS[type(operator)] + "_"
        case ast.Call(ast.Attribute(attr=name) | ast.Name(id=name) as func) if frame:
            owners = (torch, torch.Tensor, torch.nn.functional)
            is_known = isinstance(error, TypeError) and any(name in dir(x) for x in owners)
            return name if is_known and _may_be_torchs(frame.value(func)) else ""
    return ""


def _used_as_tensor(error: BaseException) -> tuple[ast.Attribute | ast.Subscript, object] | None:
    """A tensor's attribute or subscript, and the other object that it was asked of.

    A BatchEncoding raises from a method of its own, so the frame that asked may be further out.
    """
    last = innermost(error)
    for frame in list(last.outwards())[:3] if last else ():
        match frame.running, error:
            case ast.Attribute(attr=name) as node, AttributeError(name=missing, obj=owner):
                if (
                    name == missing
                    and isinstance(owner, _STAND_INS)
                    and hasattr(torch.Tensor, name)
                ):
                    return node, owner
            case ast.Subscript(container, ast.Tuple(axes)) as item, KeyError() | TypeError():
                owner = frame.value(container)
                if isinstance(owner, Mapping) and any(isinstance(x, ast.Slice) for x in axes):
                    return item, owner
    return None


def _may_be_torchs(callee: object) -> bool:
    """The user's own `split` or `norm` is no op, whatever its name."""
    if callee is UNKNOWN or isinstance(getattr(callee, "__self__", None), torch.Tensor):
        return True
    return str(getattr(callee, "__module__", "")).partition(".")[0] == "torch"


def _offending_node(node: ast.AST | None, message: str) -> tuple[ast.expr, str] | None:
    match node:
        case ast.Subscript(container) if found := _SUBSCRIPTED.match(message):
            return container, found[1]
        case ast.BinOp(left, _, right) | ast.AugAssign(left, _, right):
            if found := _LEFT.search(message):
                return left, found["kind"] or found["same"]
            if found := _RIGHT.search(message):
                return right, found["kind"]
        case ast.Call(_, args, keywords) if not any(isinstance(x, ast.Starred) for x in args):
            if found := _ARGUMENT.search(message):
                by_keyword = [keyword.value for keyword in keywords if keyword.arg == found["key"]]
                candidates = by_keyword or args[int(found["at"] or 1) - 1 :]
                return (candidates[0], found["kind"]) if candidates else None
            if (found := _FIRST_ARGUMENT.search(message)) and args and _is_function(node):
                return args[0], found["kind"]
            if (found := _ELEMENT.search(message)) and len(args) > int(found["at"]):
                items, index = args[int(found["at"])], int(found["item"])
                if isinstance(items, ast.List | ast.Tuple) and index < len(items.elts):
                    return items.elts[index], found["kind"]
                return ast.Subscript(items, ast.Constant(index)), found["kind"]
    return None


def _is_function(call: ast.Call) -> bool:
    """A method's first argument, such as the sizes of `view`, need not be a tensor."""
    if not isinstance(call.func, ast.Attribute):
        return False
    is_namespace = text(call.func.value).rpartition(".")[2] in ("torch", "F", "functional")
    is_factory = not hasattr(torch.Tensor, call.func.attr) and "conv" not in call.func.attr
    return is_namespace and not is_factory
