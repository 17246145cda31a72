"""How a cause points at a step or at a tensor from outside."""

import ast

from tensorscope.record.findings import Link
from tensorscope.record.notation import counted, dtype_text, shortened
from tensorscope.record.steps import NOWHERE, Site, Step, Value
from tensorscope.tracing.source import expression, place


def step_phrase(step: Step, seen_from: int | None = None) -> str:
    """As in: `transpose(1, 2)` in `mix` (model.py:18), 5 steps earlier."""
    phrase = f"`{shortened(_call_text(step), 40)}`"
    if function := _library_function(step.site):
        phrase = f"`{function}`'s {phrase}"
    if step.module:
        phrase += f" in `{step.module}`"
    if step.site.file:
        phrase += f" ({place(step.site)})"
    if seen_from is not None and seen_from > step.index:
        phrase += f", {counted(seen_from - step.index, 'step')} earlier"
    return phrase


def outside_phrase(value: Value) -> str:
    """As in: the input `ids`."""
    if value.replaced_at:
        return f"the value that replaced `{value.replaced_at}`"
    if value.name and value.name != value.origin:
        return f"the {value.origin} `{value.name}`"
    if value.origin:
        article = "the" if value.name else "an" if value.origin == "input" else "a"
        return f"{article} {value.origin}"
    return "a tensor that no traced op made, such as a global or one from NumPy"


def link(step: Step | None, value: Value, effect: str = "", axis: int | None = None) -> Link:
    """A row of a lineage: `value` as `step` made it or, with no step, as it came from outside."""
    shape, dtype = None if value.shape is None else tuple(value.shape), dtype_text(value.dtype)
    if step is None:
        return Link(None, value.origin, value.name, NOWHERE, shape, dtype, axis, effect)
    return Link(step.index, step.op, step.module, step.site, shape, dtype, axis, effect)


def _call_text(step: Step) -> str:
    """The op with its arguments, if the user wrote it as a call and they are all integers."""
    rest = step.args[1:] if step.args and isinstance(step.args[0], Value) else step.args
    if not rest or any(type(x) is not int for x in rest) or (step.call and step.call.builtin):
        return step.op
    if step.op == "getitem" or not isinstance(expression(step.site), ast.Call | None):
        return step.op
    keepdim = ["keepdim=True"] if step.kwargs.get("keepdim") else []
    return f"{step.op}({', '.join([*map(str, rest), *keepdim])})"


def _library_function(site: Site) -> str:
    """What the user's line called, as `rearrange`, if that ran this op outside any module."""
    frames = (x.code.co_name for x in site.path() if x.in_library and x.code)
    names = set(frames) if site.in_library and not site.own.starts_run else set()
    match expression(site.own) if names and "forward" not in names else None:
        case ast.Call(ast.Name(name) | ast.Attribute(_, name)) if name in names:
            return name
    return ""
