"""The hints that editors show at the ends of lines, and the calls behind each."""

import bisect
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TypedDict

from IPython.core.interactiveshell import InteractiveShell

from tensorscope.api.profile import Profile, profiled_of
from tensorscope.api.trace import Trace, run_of
from tensorscope.inspection.source.hints import Evaluation
from tensorscope.inspection.source.listing import Line, ListedFile, Listing, MarkKind
from tensorscope.inspection.source.wording import results_text, values_in
from tensorscope.jupyter.panels.serialization import ValueText, value_json
from tensorscope.jupyter.viewer import Viewer, serial
from tensorscope.record.notation import shortened
from tensorscope.session.source import listing_of_run
from tensorscope.session.workspace import workspace
from tensorscope.views.profile_source import profile_listing

_MAX_STEPS = 500_000  # more would hold the kernel for seconds, unasked
_MAX_BYTES, _MAX_TEXT = 800_000, 600
_CALLS_PER_PAGE, _MAX_TENSORS = 50, 12


class LineMark(TypedDict):
    """A finding that showed on a line, has its cause there, or was reached through it."""

    kind: MarkKind
    label: str
    text: str
    step: int | None


class HintedLine(TypedDict):
    """What stands at the end of a line. `step` made its last result."""

    line: int
    shapes: str
    note: str
    step: int | None
    marks: list[LineMark]


class HintedText(TypedDict):
    """A file with one of these `paths`, or else a cell, whose text has this CRC-32 in UTF-8.

    `counts` are the execution counts of a cell: the one that ran, then later runs of that text.
    """

    name: str
    paths: list[str]
    counts: list[int]
    checksum: int
    lines: list[HintedLine]


class CallTensor(TypedDict):
    """One tensor of a result, with its name or its place in a tuple."""

    name: str
    step: int | None
    value: ValueText


class LineCall(TypedDict):
    """One result of a line. `text` is all of it, for where it has no tensor."""

    module: str
    text: str
    tensors: list[CallTensor]


class LineCalls(TypedDict):
    """A page of the `total` results of a line."""

    total: int
    calls: list[LineCall]


def hints(viewer: Viewer) -> list[HintedText]:
    """The user's own files and cells that the trace in view ran."""
    texts, room = list[HintedText](), _MAX_BYTES
    for file in _listing(viewer).files:
        text = _hinted(file)
        room -= len(json.dumps({**text, "lines": []}))
        sizes = list(itertools.accumulate(len(json.dumps(x)) + 2 for x in text["lines"]))
        del text["lines"][bisect.bisect(sizes, room) :]
        if text["lines"]:
            texts.append(text)
            room -= sizes[len(text["lines"]) - 1]
    return texts


def calls(viewer: Viewer, name: str, line: int, start: int) -> LineCalls:
    """The results of a line of `hints`, in the order in which they came."""
    file = next((x for x in _listing(viewer).files if x.name == name), None)
    found = file and file.lines.get(line - _leading_blanks(_as_typed(file)[0]))
    every = [(hint, x) for hint in (found.hints if found else []) for x in hint.calls()]
    page = every[start : start + _CALLS_PER_PAGE]
    return {"total": len(every), "calls": [_call(hint.call(x)) for hint, x in page]}


def _listing(viewer: Viewer) -> Listing:
    if isinstance(profile := workspace.latest(Trace, Profile), Profile):
        return viewer.cached("costs", serial(profile), lambda: _costs_listing(profile))
    run = None if viewer.trace is None else run_of(viewer.trace)
    if run is None or run.contents is not None or len(run.record.steps) > _MAX_STEPS:
        return Listing([], [])
    return listing_of_run(run, libraries=False)


def _costs_listing(profile: Profile) -> Listing:
    """Its steps are no trace's, so there is none to select."""
    found = profiled_of(profile).found
    if len(found.record.steps) > _MAX_STEPS:
        return Listing([], [])
    listing = profile_listing(found, libraries=False)
    for line in (x for file in listing.files for x in file.lines.values()):
        line.step, line.hints = None, []
    return listing


def _hinted(file: ListedFile) -> HintedText:
    typed, counts = _as_typed(file)
    paths = [] if counts else [Path(file.name).absolute(), Path(file.name).resolve()]
    return {
        "name": file.name,
        "paths": [x.as_posix() for x in dict.fromkeys(paths)],
        "counts": counts,
        "checksum": zlib.crc32((typed or file.text).encode(errors="replace")),
        "lines": list(_lines(file, typed)),
    }


def _as_typed(file: ListedFile) -> tuple[str, list[int]]:
    """A cell's text before IPython turned it into Python, and its counts. Empty for a file."""
    label = re.fullmatch(r"In\[(\d+)\]", file.label)
    history = InteractiveShell.instance().history_manager if label else None
    if label is None or history is None or int(label[1]) >= len(history.input_hist_raw):
        return "", []
    typed, *later = history.input_hist_raw[(count := int(label[1])) :]
    reruns = [n for n, text in enumerate(later, count + 1) if text == typed]
    return typed, [count, *reversed(reruns[-20:])]


def _leading_blanks(typed: str) -> int:
    """IPython drops them."""
    return typed[: len(typed) - len(typed.lstrip())].count("\n")


def _lines(file: ListedFile, typed: str) -> Iterator[HintedLine]:
    """A magic is not the Python that ran, and one of several lines moves all that follow."""
    shift, texts = _leading_blanks(typed), dict(enumerate(typed.split("\n"), 1))
    for line in file.in_order():
        is_typed = not typed or texts.get(line.number + shift, "").strip() == line.text.strip()
        if line.is_annotated and is_typed:
            yield _line(line, shift)


def _line(line: Line, shift: int) -> HintedLine:
    marks: list[LineMark] = [
        {"kind": x.kind, "label": x.label, "text": shortened(x.text, _MAX_TEXT), "step": x.step}
        for x in line.marks
    ]
    return {
        "line": line.number + shift,
        "shapes": shortened(line.shapes, _MAX_TEXT),
        "note": line.note,
        "step": line.step,
        "marks": marks,
    }


def _call(call: Evaluation) -> LineCall:
    tensors: list[CallTensor] = [
        {"name": shortened(name, 60), "step": x.step, "value": value_json(x)}
        for name, x in list(values_in(call.result))[:_MAX_TENSORS]
    ]
    text = "" if tensors else shortened(results_text([call.result]), _MAX_TEXT)
    return {"module": shortened(call.module, 200), "text": text, "tensors": tensors}


REQUESTS = (hints, calls)
