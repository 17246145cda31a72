"""Values and places as the front end receives them. Numbers are text, since JSON has no NaN."""

import itertools
import linecache
import math
import re
from pathlib import Path
from typing import TypedDict

from tensorscope.record.notation import dtype_text, number_text, shape_text, shortened
from tensorscope.record.steps import Site, Value
from tensorscope.tracing.source import (
    SIDEBAR_FILE,
    file_label,
    frame_label,
    leading,
    line_label,
    line_text,
    place,
)

_MAX_FRAMES = 100
_MAX_CELL = 3000  # characters, which tell a cell from others that have the same line


class StatisticsText(TypedDict):
    """Of the finite elements, and the counts of the others. What is unknown is empty."""

    min: str
    max: str
    mean: str
    std: str
    nan: int
    inf: int


class ValueText(TypedDict):
    """A tensor without its elements."""

    shape: str
    dtype: str
    device: str
    stats: StatisticsText | None


class Place(TypedDict):
    """A line of source. `cellText` is the start of its cell, as that ran."""

    label: str
    line: int
    text: str
    cell: int | None
    cellText: str
    path: str | None


class StackFrame(Place):
    """A line on the way to an op."""

    inLibrary: bool


def value_json(value: Value) -> ValueText:
    """A value's shape, dtype, device and statistics."""
    stats: StatisticsText | None = None
    if (found := value.stats) is not None:
        low, high, mean, std = ("" if math.isnan(x) else number_text(x) for x in found[:4])
        stats = StatisticsText(min=low, max=high, mean=mean, std=std, nan=found.nan, inf=found.inf)
    return {
        "shape": shape_text(value.shape),
        "dtype": dtype_text(value.dtype),
        "device": str(value.device),
        "stats": stats,
    }


def place_json(site: Site) -> Place | None:
    """The user's line behind a site. `cell` or `path` is set if the front end can go there."""
    if _is_in_source(first := leading(site)):
        return _line_json(first, place(site))
    return _line_json(site, line_label(site)) if _is_in_source(site) else None


def path_json(site: Site) -> list[StackFrame]:
    """The innermost frames of a site, outermost first."""
    path = itertools.islice(site.path() if site.file else (), _MAX_FRAMES)
    return [_frame_json(x) for x in path if _is_in_source(x)][::-1]


def _is_in_source(site: Site) -> bool:
    """The sidebar's own call of the model is no line of the user's."""
    return bool(site.file) and not site.file.endswith(SIDEBAR_FILE)


def _frame_json(site: Site) -> StackFrame:
    label = re.sub("/.*/", "/…/", frame_label(site)) if site.in_library else frame_label(site)
    return {**_line_json(site, label), "inLibrary": site.in_library}


def _line_json(site: Site, label: str) -> Place:
    cell, file = re.fullmatch(r"In\[(\d+)\]", file_label(site.file)), Path(site.file)
    near = not cell and file.is_relative_to(Path.cwd()) and file.is_file()
    # JupyterLab refuses to open what is hidden, such as a library in `.venv`.
    near = near and not any(x.startswith(".") for x in file.relative_to(Path.cwd()).parts)
    return {
        "label": label,
        "line": site.line,
        "text": shortened(line_text(site), 400),
        "cell": int(cell[1]) if cell else None,
        "cellText": "".join(linecache.getlines(site.file))[:_MAX_CELL] if cell else "",
        "path": file.relative_to(Path.cwd()).as_posix() if near else None,
    }
