"""Calls operands what the user's own line calls them."""

import ast
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any

from tensorscope.record.notation import shortened
from tensorscope.record.steps import ModuleCall, Site, Step, Value
from tensorscope.tracing.ops import args_as_written
from tensorscope.tracing.source import expression

ArgumentNames = dict[int, str]  # by the id of the argument
Pairs = Iterator[tuple[ast.expr, Any]]

# `2 * x` reaches torch as `x * 2`, so with a number on one side the order says nothing.
_SYMMETRIC = ast.Add | ast.Mult | ast.BitAnd | ast.BitOr | ast.BitXor | ast.cmpop
_NUMBER = re.compile(
    r"(float|int|len|math\.\w+|torch\.finfo)\(.*|\w+\.(inf|pi|nan)|.*\.(size\(-?\d\)|shape\[-?\d])"
)
_NAMELESS = ast.Constant | ast.ListComp


def names_in_step(step: Step, earlier: Sequence[Step] = ()) -> ArgumentNames:
    """Names for a step's values. Inside torch's own modules, only the call's arguments have one."""
    node = expression(step.site)
    if step.call is None or not step.call.builtin or _calls(node, step.op):
        return _names(_pairs(node, step))
    names = names_in_module_call(step.site, step.call)
    for value in step.operands if earlier else ():
        if name := names.get(id(_unconverted(value, earlier))):
            names.setdefault(id(value), name)
    return names


def operand_names(step: Step) -> list[str]:
    """A name for each of the step's operands, the user's where there is one."""
    names_by_id = names_in_step(step)
    return [
        names_by_id.get(id(value)) or value.name or (f"operand {index + 1}" if index else "input")
        for index, value in enumerate(step.operands)
    ]


def names_in_module_call(site: Site, call: ModuleCall) -> ArgumentNames:
    """Names for the arguments of a call of one of torch's modules, from the user's line."""
    while call.parent is not None and call.parent.builtin:
        call = call.parent
    return names_in_call(site, call.args, call.kwargs)


def names_in_call(site: Site, args: Sequence[Any], kwargs: Mapping[str, Any]) -> ArgumentNames:
    """Names from the call at `site`, whose last positional arguments are `args`."""
    node = expression(site)
    if not isinstance(node, ast.Call):
        return {}
    written = node.args[-len(args) :] if 0 < len(args) <= len(node.args) else []
    return _names(_call_pairs(written, node.keywords, args, kwargs))


def text(node: ast.expr) -> str:
    """The expression's source, short enough to stand between backticks."""
    return shortened(ast.unparse(node), 60).replace("`", "'")


def _unconverted(mask: Value, steps: Sequence[Step]) -> Value:
    """Torch's attention layers swap a boolean mask for an additive one before they check it."""
    step = None if mask.step is None else steps[mask.step]
    if step and step.op == "masked_fill_" and step.call and step.call.builtin:
        return step.operands[1]
    return mask


def _pairs(node: ast.AST | None, step: Step) -> Pairs:
    args = args_as_written(step)
    match node:
        case ast.Call():
            yield from _op_call_pairs(node, step)
        case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
            if len(args) != 2:
                return
            if isinstance(args[1], Value) or not isinstance(operator, _SYMMETRIC):
                yield from zip((left, right), args, strict=True)
            elif _is_number(left) != _is_number(right):
                yield (right if _is_number(left) else left), args[0]
        case ast.AugAssign(target, _, value):
            yield from zip((target, value), args, strict=False)
        case ast.Assign([ast.Subscript(tensor, index)], value):
            yield from zip((tensor, index, value), args, strict=False)
        case ast.Subscript(tensor, index):
            yield from zip((tensor, index), args, strict=False)
        case ast.UnaryOp(_, only) | ast.Attribute(only) | ast.If(only) | ast.While(only):
            yield from zip((only,), args, strict=False)
        case ast.Assert(only) | ast.IfExp(only):
            yield from zip((only,), args, strict=False)


def _op_call_pairs(node: ast.Call, step: Step) -> Pairs:
    written = list(node.args)
    is_method = getattr(step.func, "__qualname__", "").startswith("Tensor")
    if is_method and isinstance(node.func, ast.Attribute) and _calls(node, step.op):
        written.insert(0, node.func.value)
    elif not _calls(node, step.op) and len(written) != len(step.args):
        return  # the line called something that made this op in turn
    elif step.site.node and step.op not in text(node.func):
        return  # so did a helper of the generated code
    args, kwargs = _as_written(step.func, step.args, step.kwargs, len(written))
    yield from _call_pairs(written, node.keywords, args, kwargs)


def _as_written(
    func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], positional: int
) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """Torch's Python functions pass their arguments on in a form of their own."""
    if not isinstance(func, FunctionType):
        return args, kwargs
    parameters = inspect.signature(func).parameters.values()
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
        return args, kwargs
    names = [parameter.name for parameter in parameters]
    by_name = {**dict(zip(names, args, strict=False)), **kwargs}
    return [by_name.get(name) for name in names[:positional]], by_name


def _call_pairs(
    written: Sequence[ast.expr],
    keywords: Sequence[ast.keyword],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Pairs:
    for node, argument in zip(written, args, strict=False):
        if isinstance(node, ast.Starred):
            break
        yield node, argument
    for keyword in keywords:
        if keyword.arg is not None and keyword.arg in kwargs:
            yield keyword.value, kwargs[keyword.arg]


def _names(pairs: Pairs) -> ArgumentNames:
    names: ArgumentNames = {}
    for node, argument in pairs:
        if not isinstance(node, _NAMELESS) and not isinstance(argument, int | float | str):
            names.setdefault(id(argument), text(node))
        if not isinstance(argument, list | tuple):
            continue
        members = node.elts if isinstance(node, ast.List | ast.Tuple) else []
        if len(members) != len(argument) or any(isinstance(x, ast.Starred) for x in members):
            count = len(argument) if isinstance(node, ast.Name | ast.Attribute) else 0
            members = [ast.Subscript(node, ast.Constant(index)) for index in range(count)]
        names = _names(zip(members, argument, strict=False)) | names
    return names


def _calls(node: ast.AST | None, op: str) -> bool:
    """Whether the node calls something of that name, other than a module that `self` holds."""
    if not isinstance(node, ast.Call):
        return node is not None
    if isinstance(node.func, ast.Attribute):
        return node.func.attr.strip("_") == op.strip("_") and text(node.func.value) != "self"
    return isinstance(node.func, ast.Name) and node.func.id == op


def _is_number(node: ast.expr) -> bool:
    """Whether the text alone shows that this is no tensor."""
    match node:
        case ast.BinOp(left, _, right):
            return _is_number(left) and _is_number(right)
        case ast.UnaryOp(_, operand):
            return _is_number(operand)
    return isinstance(node, ast.Constant) or bool(_NUMBER.fullmatch(ast.unparse(node)))
