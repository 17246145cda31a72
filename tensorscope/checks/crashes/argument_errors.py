"""Explains a tuple or None where a tensor belongs. Such a call fails before it becomes an op."""

import ast
import inspect
import re
from collections.abc import Mapping

import torch

from tensorscope.checks.catalog import NOT_A_TENSOR, Violation
from tensorscope.checks.crashes.non_tensor_args import Returned, not_a_tensor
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
_NON_TENSOR = r"(?P<kind>NoneType|tuple|list|dict|numpy\.ndarray|\w*Output\w*)"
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
    if isinstance(error, AttributeError) and isinstance(node, ast.Attribute):
        holds_tensors = error.obj is None or isinstance(error.obj, tuple | list | dict)
        if holds_tensors and error.name == node.attr and hasattr(torch.Tensor, node.attr):
            return not_a_tensor(text(node.value), error.obj)
    if isinstance(node, ast.Call) and node.args and _NO_LIST.match(message_of(error)):
        details = f"`{text(node.args[0])}` is a single tensor; expected a list or tuple of them."
        return TENSOR_LIST(details, hint="Put the tensors in one list, as in `[a, b]`.")
    if not isinstance(error, TypeError) or not (found := _offending_node(node, message_of(error))):
        return None
    offender, kind = found
    variables = failure.frame.f_locals if failure.frame else {}
    if isinstance(offender, ast.Name) and offender.id in variables:
        return not_a_tensor(offender.id, variables[offender.id])
    if isinstance(offender, ast.Constant):
        return NOT_A_TENSOR(f"An operand is {text(offender)}; expected a tensor.")
    if kind == "NoneType":
        return not_a_tensor(text(offender), None)
    if isinstance(offender, ast.Call):
        return not_a_tensor(text(offender), Returned(kind))
    return NOT_A_TENSOR(f"`{text(offender)}` is of type {kind}; expected a tensor.")


def attempted_op(failure: Failure) -> str:
    """The op that the user's expression was about to be, or "" if it was none."""
    error = failure.error
    match expression(failure.raised_at):
        case ast.Subscript() if _SUBSCRIPTED.match(message_of(error)):
            return "getitem"
        case ast.BinOp(op=operator) if re.search("Tensor|Parameter", message_of(error)):
            return _OPERATORS.get(type(operator), "")
        case ast.AugAssign(op=operator) if (
            "Tensor" in message_of(error) and type(operator) in _OPERATORS
        ):
            return _OPERATORS[type(operator)] + "_"
        case ast.Call(ast.Attribute(attr=name) | ast.Name(id=name)) if isinstance(error, TypeError):
            owners = (torch, torch.Tensor, torch.nn.functional)
            return name if any(name in dir(owner) for owner in owners) else ""
        case ast.Attribute(attr=name) if isinstance(error, AttributeError):
            return name if hasattr(torch.Tensor, name) else ""
    return ""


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
