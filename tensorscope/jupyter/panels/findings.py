"""The findings, sorted and filtered, and the details of one."""

from collections.abc import Callable
from typing import Any

from tensorscope.api.trace import run_of
from tensorscope.jupyter.panels.serialization import Json, path_json, place_json
from tensorscope.jupyter.viewer import Viewer
from tensorscope.record.findings import Finding, Link, Sketch
from tensorscope.record.notation import shape_text

_MAX_ROWS = 200
_MAX_LINKS = 60
_ORDERS: dict[str, Callable[[Finding], Any]] = {
    "severity": lambda found: found.severity,
    "check": lambda found: found.check,
    "step": lambda found: -1 if found.step is None else found.step,
}


def page(viewer: Viewer, text: str, order: str, descending: bool) -> Json:
    """The findings that mention every word of `text`, sorted by the column `order`."""
    numbered = enumerate(run_of(viewer.require_trace()).findings())
    rows = [(number, found) for number, found in numbered if _mentions(found, text)]
    rows.sort(key=lambda row: _ORDERS[order](row[1]), reverse=descending)
    return {"total": len(rows), "rows": [_row(*row) for row in rows[:_MAX_ROWS]]}


def details(viewer: Viewer, number: int) -> Json:
    """One finding's explanation, operands and cause chain."""
    found = run_of(viewer.require_trace()).findings()[number]
    chain, skipped = list(found.cause.chain), max(len(found.cause.chain) - _MAX_LINKS, 0)
    del chain[_MAX_LINKS // 2 : _MAX_LINKS // 2 + skipped]
    return {
        "details": found.details,
        "cause": found.cause.text,
        "hint": found.hint,
        "place": place_json(found.site.shown),
        "frames": path_json(found.site),
        "causePlace": place_json(found.cause.site.shown) if _is_elsewhere(found) else None,
        "operands": [_operand(sketch) for sketch in found.operands],
        "chain": [_link(link) for link in chain],
        "skipped": skipped,  # from the middle of the chain
    }


def backward(viewer: Viewer) -> None:
    """Check the trace's gradients."""
    viewer.require_trace().backward()


def _mentions(found: Finding, text: str) -> bool:
    fields = (found.severity, found.check, found.op, found.module, found.description, found.details)
    return all(word in " ".join(fields).lower() for word in text.lower().split())


def _is_elsewhere(found: Finding) -> bool:
    cause, effect = found.cause.site.shown, found.site.shown
    return (cause.file, cause.line) != (effect.file, effect.line)


def _row(number: int, found: Finding) -> Json:
    names = ("severity", "check", "step", "op", "module", "description")
    return {"number": number} | {name: getattr(found, name) for name in names}


def _operand(sketch: Sketch) -> Json:
    names = ("name", "shape", "dtype", "device")
    return {"marked": list(sketch.marked)} | {name: getattr(sketch, name) for name in names}


def _link(link: Link) -> Json:
    names = ("step", "op", "module", "effect")
    is_tensor = link.shape is not None or link.dtype  # a statement or a call may have none
    shape = shape_text(link.shape) if is_tensor else ""
    return {"shape": shape} | {name: getattr(link, name) for name in names}


REQUESTS = (page, details, backward)
