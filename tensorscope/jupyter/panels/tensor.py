"""The selected tensor: its statistics, its histogram and one plane of it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypedDict

import torch

from tensorscope.api.debugger import session_of
from tensorscope.api.trace import run_of
from tensorscope.errors import UsageError
from tensorscope.jupyter.panels.serialization import ValueText, value_json
from tensorscope.jupyter.viewer import Viewer
from tensorscope.record.notation import number_text
from tensorscope.record.steps import Step, Value
from tensorscope.torch_compat.nesting import main_tensors
from tensorscope.tracing.dataflow import describe
from tensorscope.tracing.statistics import statistics
from tensorscope.views.tensor_summary import (
    can_draw,
    first_nonfinite,
    heat_map,
    histogram,
    whole_plane,
)

_MAX_CELLS = (96, 128)
_MAX_NAMES = 1000


class Bars(TypedDict):
    """A histogram of the finite elements."""

    edges: list[str]
    counts: list[int]
    sampled: bool


class Heat(TypedDict):
    """A plane, with a cell for each `block` of elements. NaN and inf are text."""

    axes: tuple[int | None, int]
    spans: tuple[tuple[int, int], tuple[int, int]]
    index: Sequence[int]
    block: tuple[int, int]
    scale: float
    cells: list[list[float | str]]


class TensorView(TypedDict):
    """One of a step's `outputs`. `nonfinite` has the index of the first NaN and the first inf."""

    title: str
    outputs: int
    value: ValueText
    remark: str
    sizes: list[int]
    histogram: Bars | None
    heat: Heat | None
    nonfinite: list[tuple[Sequence[int], str]]


def kept(viewer: Viewer) -> list[str]:
    """The names of the tensors that hooks kept."""
    return list(viewer.require_trace().tensors)[:_MAX_NAMES]


def view(
    viewer: Viewer,
    output: int = 0,
    axes: Sequence[int | None] | None = None,
    index: Sequence[int] | None = None,
    spans: Sequence[Sequence[int]] | None = None,
) -> TensorView:
    """The selected tensor's summary. By default its plane has the first NaN or inf in view."""
    selection = viewer.selection
    trace = viewer.trace
    if trace is not None and run_of(trace).replayer is None and selection.step is not None:
        return _recorded(run_of(trace).record.steps[selection.step], output)
    title, tensors = viewer.cached("tensors", selection, lambda: _selected(viewer))
    tensor = tensors[output]
    value = describe(tensor)
    stats = value.stats = statistics(tensor)
    answer = _undrawn(title, len(tensors), value)
    if stats is None or not can_draw(tensor, stats):
        return answer
    plane = whole_plane(tensor, stats, axes)
    if index is not None:
        plane = replace(plane, index=tuple(index))
    if spans is not None:
        plane = replace(plane, spans=((spans[0][0], spans[0][1]), (spans[1][0], spans[1][1])))
    bars, heat = histogram(tensor, stats), heat_map(tensor, plane, _MAX_CELLS)
    answer["sizes"] = list(tensor.shape)
    answer["nonfinite"] = [
        (x.position, number_text(x.number)) for x in first_nonfinite(tensor, stats)
    ]
    if bars is not None:
        edges = [number_text(x) for x in bars.edges]
        answer["histogram"] = {"edges": edges, "counts": bars.counts, "sampled": bars.sampled}
    answer["heat"] = {
        "axes": plane.axes,
        "spans": plane.spans,
        "index": plane.index,
        "block": heat.block,
        "scale": heat.scale,
        "cells": [_row(x) for x in heat.cells],
    }
    return answer


def _undrawn(title: str, outputs: int, value: Value, remark: str = "") -> TensorView:
    return {
        "title": title,
        "outputs": outputs,
        "value": value_json(value),
        "remark": remark,
        "sizes": [],
        "histogram": None,
        "heat": None,
        "nonfinite": [],
    }


def _recorded(step: Step, output: int) -> TensorView:
    values = step.operands if step.failed else step.outputs
    if not values:
        raise UsageError(f"Step {step.index} has no value.")
    remark = "A saved trace holds the elements only of what hooks kept."
    return _undrawn(_title(step), len(values), values[output], remark)


def _title(step: Step) -> str:
    title = f"{step.op} in {step.module}" if step.module else step.op
    return f"Inputs of {title}" if step.failed else title


def _selected(viewer: Viewer) -> tuple[str, list[torch.Tensor]]:
    trace, selection, paused = viewer.require_trace(), viewer.selection, viewer.paused
    if selection.kept is not None:
        return selection.kept, [trace.tensors[selection.kept]]
    if selection.step is None:
        raise UsageError("Select a step, a node or a kept tensor.")
    step = run_of(trace).record.steps[selection.step]
    title = _title(step)
    if step.failed:
        return title, _inputs_of_failure(viewer, step.index)
    pause = paused and session_of(paused).pause
    if paused and pause and pause.event.step is step and (held := main_tensors(paused.output)):
        return title, held
    return title, main_tensors(trace.value(step.index))


def _inputs_of_failure(viewer: Viewer, index: int) -> list[torch.Tensor]:
    paused, trace = viewer.paused, viewer.require_trace()
    if paused and paused.position == index and (held := main_tensors(paused.inputs)):
        return held
    made = (x for x in run_of(trace).record.steps[index].operands if x.position is not None)
    tensors = [main_tensors(trace.value(x.step or 0))[x.position or 0] for x in made]
    if not tensors:
        raise UsageError(f"Step {index} raised an error, so it has no value.")
    return tensors


def _row(cells: list[float]) -> list[float | str]:
    return [x if math.isfinite(x) else number_text(x) for x in cells]


REQUESTS = (kept, view)
