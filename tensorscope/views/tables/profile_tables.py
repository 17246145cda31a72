"""The DataFrames of a profile. Their columns are public, and what was not measured is missing."""

import pandas as pd

from tensorscope.profiling.result import Cost, Measurements
from tensorscope.profiling.totals import by_line, by_module
from tensorscope.record.steps import NOWHERE, Step
from tensorscope.tracing.source import line_text
from tensorscope.views.tables.trace_tables import PLACE, USER_PLACE, place_cells, with_nodes
from tensorscope.views.tables.typed_frame import Columns, table

_TEXT = "str"
# Each has a total of the same name, which is None if it was not measured.
_MEASURES: Columns = {"seconds": float, "backward_seconds": float}
_MEASURES |= dict.fromkeys(("flops", "backward_flops", "saved_bytes", "peak_bytes"), "Int64")
_COSTS = _MEASURES | {"bytes_at_peak": "Int64"}
_ORIGIN: Columns = {"phase": _TEXT, "step": "Int64", "op": _TEXT, "module": _TEXT}


def steps_table(found: Measurements) -> pd.DataFrame:
    columns = {"op": _TEXT, "module": _TEXT, "shape": object, **_COSTS, **PLACE, **USER_PLACE}
    rows = (
        (
            *(step.op, step.module, _shape(step), *_cost_cells(found, cost)),
            *(*place_cells(step.site), *place_cells(step.site.own)),
        )
        for step, cost in zip(found.record.steps, found.costs, strict=False)
    )
    return with_nodes(table(rows, columns, "step"), found.record.steps)


def modules_table(found: Measurements) -> pd.DataFrame:
    columns = {"module": _TEXT, "type": _TEXT, "depth": int, "calls": int, **_COSTS}
    columns |= {"self_seconds": float, "self_backward_seconds": float}
    rows = (
        (
            *(x.path, x.kind, x.depth, x.calls, *_cost_cells(found, x.total)),
            *_cost_cells(found, x.own)[:2],
        )
        for x in by_module(found)
    )
    return table(rows, columns, None)


def lines_table(found: Measurements) -> pd.DataFrame:
    columns = {**PLACE, "code": _TEXT, "steps": int, **_COSTS}
    rows = (
        (*place_cells(x.site), line_text(x.site), x.steps, *_cost_cells(found, x.total))
        for x in by_line(found)
    )
    return table(rows, columns, None)


def memory_table(found: Measurements) -> pd.DataFrame:
    rows = ((*_origin_cells(x.step, x.is_backward), x.bytes, x.peak_bytes) for x in found.levels)
    return table(rows, _ORIGIN | {"bytes": "int64", "peak_bytes": "int64"}, None)


def alive_table(found: Measurements) -> pd.DataFrame:
    columns = {"bytes": "int64", "kind": _TEXT, "shape": object, "parameter": _TEXT}
    rows = (
        (
            *(x.bytes, x.kind, x.shape, x.parameter, *_origin_cells(x.step, x.is_backward)),
            *place_cells(x.step.site if x.step else NOWHERE),
        )
        for x in found.alive
    )
    return table(rows, columns | _ORIGIN | PLACE, None)


def _cost_cells(found: Measurements, cost: Cost) -> list[float | None]:
    cells = {x: None if getattr(found, x) is None else getattr(cost, x) for x in _MEASURES}
    if cost.uncounted and not cost.flops:
        cells["flops"] = None
    if cost.backward_uncounted and not cost.backward_flops:
        cells["backward_flops"] = None
    return [*cells.values(), None if found.peak_bytes is None else cost.bytes_at_peak]


def _origin_cells(step: Step | None, is_backward: bool) -> tuple[object, ...]:
    phase = "backward" if is_backward else "forward"
    return (phase, step.index, step.op, step.module) if step else (phase, None, "", "")


def _shape(step: Step) -> tuple[int, ...] | None:
    shape = step.outputs[0].shape if step.outputs else None
    return None if shape is None else tuple(shape)
