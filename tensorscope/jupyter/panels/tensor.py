"""The selected tensor: its statistics, its pictures, its largest elements and its tokens."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, TypedDict

import torch

from tensorscope.api.debugger import session_of
from tensorscope.api.trace import run_of
from tensorscope.errors import ReplayError, UsageError
from tensorscope.inspection.tensor_tokens import TensorTokens
from tensorscope.jupyter.panels.serialization import ValueText, value_json
from tensorscope.jupyter.viewer import Viewer
from tensorscope.record.notation import number_text
from tensorscope.record.steps import Step, Value
from tensorscope.session.rerun import tokens_of
from tensorscope.session.run import Run
from tensorscope.torch_compat.nesting import main_tensors
from tensorscope.tracing.dataflow import describe
from tensorscope.tracing.statistics import statistics
from tensorscope.views.reports.tensor import step_title
from tensorscope.views.reports.token_labels import visible
from tensorscope.views.tensor_summary import (
    HeatMap,
    can_draw,
    heat_map,
    histogram,
    notable_elements,
    picture_through,
    whole_plane,
)

MAX_CELLS = (96, 128)
MAX_NAMES = 1000

Spans = tuple[tuple[int, int], tuple[int, int]]


class Bars(TypedDict):
    """A histogram of the finite elements."""

    edges: list[str]
    counts: list[int]
    sampled: bool


class Heat(TypedDict):
    """A plane, with a cell for each `block` of elements. NaN and inf are text. The `tokens` of
    the rows and of the columns are those of each block's first position, if any."""

    axes: tuple[int | None, int]
    spans: Spans
    index: Sequence[int]
    block: tuple[int, int]
    scale: float
    cells: list[list[float | str]]
    tokens: tuple[list[str], list[str]]


class Located(TypedDict):
    """One element."""

    position: Sequence[int]
    number: str
    is_finite: bool
    tokens: list[str]


class Picture(TypedDict):
    """An image, or a grid of channels, as a PNG."""

    url: str
    width: int
    caption: str


class TensorView(TypedDict):
    """One of a step's `outputs`. `elements` has the first NaN, the first inf and the largest."""

    title: str
    outputs: int
    value: ValueText
    remark: str
    sizes: list[int]
    histogram: Bars | None
    heat: Heat | None
    picture: Picture | None
    elements: list[Located]


class _Selected(NamedTuple):
    """The selected tensors. `values` are the same in the record, as far as they are known."""

    title: str
    tensors: Sequence[torch.Tensor]
    values: Sequence[Value]


def kept(viewer: Viewer) -> list[str]:
    """The names of the tensors that hooks kept."""
    return list(viewer.require_trace().tensors)[:MAX_NAMES]


def view(
    viewer: Viewer,
    output: int = 0,
    axes: Sequence[int | None] | None = None,
    index: Sequence[int] | None = None,
    spans: Spans | None = None,
) -> TensorView:
    """The selected tensor's summary. By default its plane has the first NaN or inf in view."""
    selection, run = viewer.selection, run_of(viewer.require_trace())
    if run.replayer is None and selection.step is not None:
        return _recorded(run.record.steps[selection.step], output)
    selected = viewer.cached("tensors", selection, lambda: _selected(viewer))
    tensor, key = selected.tensors[output], (selection, output)
    value = describe(tensor)
    stats = value.stats = statistics(tensor)
    answer = _undrawn(selected.title, len(selected.tensors), value)
    if stats is None or not can_draw(tensor, stats):
        return answer
    tokens = viewer.cached("tokens", key, lambda: _tokens(run, selected, output))
    nonfinite, largest = viewer.cached(
        "notable", (key, stats), lambda: notable_elements(tensor, stats, tokens)
    )
    plane = whole_plane(tensor, nonfinite, axes)
    plane = replace(plane, index=tuple(index or plane.index), spans=spans or plane.spans)
    heat = heat_map(tensor, plane, MAX_CELLS, tokens)
    answer["sizes"], answer["heat"] = list(tensor.shape), heat_json(heat, heat.tokens)
    answer["elements"] = [
        {
            "position": x.position,
            "number": number_text(x.number),
            "is_finite": math.isfinite(x.number),
            "tokens": list(map(visible, x.tokens)),
        }
        for x in (*nonfinite, *largest)
    ]
    if bars := histogram(tensor, stats):
        edges = [number_text(x) for x in bars.edges]
        answer["histogram"] = {"edges": edges, "counts": bars.counts, "sampled": bars.sampled}
    if picture := picture_through(tensor, heat):
        answer["picture"] = {"url": picture.url, "width": picture.width, "caption": picture.caption}
    return answer


def heat_json(heat: HeatMap, tokens: tuple[Sequence[str], Sequence[str]]) -> Heat:
    """The heat map with these labels for its rows and columns."""
    return {
        "axes": heat.plane.axes,
        "spans": heat.plane.spans,
        "index": heat.plane.index,
        "block": heat.block,
        "scale": heat.scale,
        "cells": [[x if math.isfinite(x) else number_text(x) for x in row] for row in heat.cells],
        "tokens": (list(map(visible, tokens[0])), list(map(visible, tokens[1]))),
    }


def _undrawn(title: str, outputs: int, value: Value, remark: str = "") -> TensorView:
    return {
        "title": title,
        "outputs": outputs,
        "value": value_json(value),
        "remark": remark,
        "sizes": [],
        "histogram": None,
        "heat": None,
        "picture": None,
        "elements": [],
    }


def _recorded(step: Step, output: int) -> TensorView:
    values = step.operands if step.failed else step.outputs
    if not values:
        raise UsageError(f"Step {step.index} has no value.")
    remark = "A saved trace holds the elements only of what hooks kept."
    return _undrawn(step_title(step), len(values), values[output], remark)


def _selected(viewer: Viewer) -> _Selected:
    trace, selection, paused = viewer.require_trace(), viewer.selection, viewer.paused
    if (name := selection.kept) is not None:
        return _Selected(
            name or "The model", [trace.tensors[name]], _kept_values(run_of(trace), name)
        )
    if selection.step is None:
        raise UsageError("Select a step, a node or a kept tensor.")
    step = run_of(trace).record.steps[selection.step]
    if step.failed:
        return _inputs_of_failure(viewer, step)
    pause = paused and session_of(paused).pause
    if paused and pause and pause.event.step is step and (held := main_tensors(paused.output)):
        return _Selected(step_title(step), held, step.outputs)
    return _Selected(step_title(step), main_tensors(trace.value(step.index)), step.outputs)


def _kept_values(run: Run, name: str) -> list[Value]:
    """The last output of the module of that name, if it is what was kept."""
    kinds = {(x.on, x.tap) for x in run.tensors.entries if x.name == name}
    outputs = [x.output for x in run.record.calls if x.path == name and x.output]
    return outputs[-1:] if kinds == {("output", False)} else []


def _inputs_of_failure(viewer: Viewer, step: Step) -> _Selected:
    paused, trace = viewer.paused, viewer.require_trace()
    if paused and paused.position == step.index and (held := main_tensors(paused.inputs)):
        return _Selected(step_title(step), held, step.operands)
    made = [x for x in step.operands if x.position is not None]
    if not made:
        raise UsageError(f"Step {step.index} raised an error, so it has no value.")
    tensors = [main_tensors(trace.value(x.step or 0))[x.position or 0] for x in made]
    return _Selected(step_title(step), tensors, made)


def _tokens(run: Run, selected: _Selected, output: int) -> TensorTokens | None:
    if [x.shape for x in selected.values] == [describe(x).shape for x in selected.tensors]:
        with suppress(ReplayError):  # a kept tensor outlives the weights that made it
            return tokens_of(run, selected.values[output])
    return None


REQUESTS = (kept, view)
