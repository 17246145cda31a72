"""The findings, sorted and filtered, and the details of one."""

from collections.abc import Callable, Sequence
from typing import Any, TypedDict

from tensorscope.api.trace import run_of
from tensorscope.jupyter.panels.serialization import Place, StackFrame, path_json, place_json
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


class FindingRow(TypedDict):
    """A finding's headline. `number` is its row in `trace.findings`."""

    number: int
    severity: str
    check: str
    step: int | None
    op: str
    module: str
    description: str


class FindingPage(TypedDict):
    """The first of the `total` findings that pass a filter."""

    total: int
    rows: list[FindingRow]


class OperandSketch(TypedDict):
    """An operand of the failing op. `marked` has the axes that clash, and "dtype" or "device"."""

    name: str
    shape: Sequence[int] | None
    dtype: str
    device: str
    marked: list[int | str]


class ChainLink(TypedDict):
    """One step on the way from a cause to its finding."""

    step: int | None
    op: str
    module: str
    shape: str
    effect: str


class FindingDetails(TypedDict):
    """One finding in full. `causePlace` is set if that is another line, and `skipped` links are
    cut from the middle of its chain."""

    details: str
    cause: str
    hint: str
    place: Place | None
    frames: list[StackFrame]
    causePlace: Place | None
    operands: list[OperandSketch]
    chain: list[ChainLink]
    skipped: int


def page(viewer: Viewer, text: str, order: str, descending: bool) -> FindingPage:
    """The findings that mention every word of `text`, sorted by the column `order`."""
    numbered = enumerate(run_of(viewer.require_trace()).findings())
    rows = [(number, found) for number, found in numbered if _mentions(found, text)]
    rows.sort(key=lambda row: _ORDERS[order](row[1]), reverse=descending)
    return {"total": len(rows), "rows": [_row(*row) for row in rows[:_MAX_ROWS]]}


def details(viewer: Viewer, number: int) -> FindingDetails:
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
        "skipped": skipped,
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


def _row(number: int, found: Finding) -> FindingRow:
    return {
        "number": number,
        "severity": found.severity,
        "check": found.check,
        "step": found.step,
        "op": found.op,
        "module": found.module,
        "description": found.description,
    }


def _operand(sketch: Sketch) -> OperandSketch:
    return {
        "name": sketch.name,
        "shape": sketch.shape,
        "dtype": sketch.dtype,
        "device": sketch.device,
        "marked": list(sketch.marked),
    }


def _link(link: Link) -> ChainLink:
    is_tensor = link.shape is not None or link.dtype  # a statement or a call may have none
    shape = shape_text(link.shape) if is_tensor else ""
    return ChainLink(
        step=link.step, op=link.op, module=link.module, shape=shape, effect=link.effect
    )


REQUESTS = (page, details, backward)
