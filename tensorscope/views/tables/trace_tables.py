"""The DataFrames of a trace. Their columns are public."""

import math
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import pandas as pd

from tensorscope.record.findings import Link
from tensorscope.record.gradients import Gradients
from tensorscope.record.memory import memory_of
from tensorscope.record.notation import dtype_text
from tensorscope.record.steps import Record, Site, Statistics, Step, Value
from tensorscope.views.tables.typed_frame import Columns, table

if TYPE_CHECKING:
    from tensorscope.onnx.hierarchy.weight_table import WeightRow


_TEXT = "str"
STATISTICS: Columns = dict.fromkeys(("min", "max", "mean", "std"), float)
STATISTICS |= {"nan": "Int64", "inf": "Int64"}
_VALUE: Columns = {"shape": object, "dtype": _TEXT, "device": _TEXT, **STATISTICS}
PLACE: Columns = {"file": _TEXT, "line": "Int64"}
USER_PLACE: Columns = {"user_file": _TEXT, "user_line": "Int64"}
_STEPS = {"op": _TEXT, "module": _TEXT, **_VALUE, **PLACE, "seconds": float, "inputs": object}
_STEPS |= {"memory": "int64", **USER_PLACE}
_MODULES = {"module": _TEXT, "type": _TEXT, "depth": int, "start": int, "stop": "Int64", **_VALUE}
_MODULES |= {"seconds": float}


def steps_table(record: Record) -> pd.DataFrame:
    rows = (
        (
            step.op,
            step.module,
            *_value_cells(step.outputs[0] if step.outputs else None),
            *place_cells(step.site),
            step.seconds,
            step.sources,
            memory_of(step),
            *place_cells(step.site.own),
        )
        for step in record.steps
    )
    frame = table(rows, _STEPS, "step")
    if any(allocated := [step.allocated for step in record.steps]):  # only on a GPU
        frame["allocated"] = pd.array(allocated, dtype="Int64")
    return with_nodes(frame, record.steps)


def modules_table(record: Record) -> pd.DataFrame:
    rows = (
        (
            call.path,
            call.kind,
            sum(1 for outer in call.stack()[:-1] if outer.kind),
            call.start,
            call.stop,
            *_value_cells(call.output),
            call.seconds,
        )
        for call in record.calls
    )
    return table(rows, _MODULES, "call")


def with_gradients(steps: pd.DataFrame, gradients: Gradients) -> pd.DataFrame:
    rows = (statistics_cells(gradients.steps.get(index)) for index in range(len(steps)))
    return steps.join(table(rows, STATISTICS, "step").add_prefix("grad_"))


def gradients_table(gradients: Gradients) -> pd.DataFrame:
    columns = {"parameter": _TEXT, "shape": object, "status": _TEXT, "norm": float, **STATISTICS}
    rows = (
        (x.name, x.shape, x.status, x.norm, *statistics_cells(x.stats))
        for x in gradients.parameters
    )
    return table(rows, columns, None)


def weights_table(weights: Iterable["WeightRow"]) -> pd.DataFrame:
    columns: Columns = dict.fromkeys(("path", "owner", "kind", "dtype"), _TEXT)
    columns |= {"shape": object, "bytes": "int64", "name": _TEXT}
    return table(map(attrgetter(*columns), weights), columns, None)


def lineage_table(chain: Sequence[Link]) -> pd.DataFrame:
    columns = {"step": "Int64", "op": _TEXT, "module": _TEXT, "shape": object, "dtype": _TEXT}
    columns |= {"axis": "Int64", "effect": _TEXT, **PLACE, **USER_PLACE}
    rows = (
        (
            *(x.step, x.op, x.module, x.shape, x.dtype, x.axis, x.effect),
            *(*place_cells(x.site), *place_cells(x.site.own)),
        )
        for x in chain
    )
    return with_nodes(table(rows, columns, None), chain)


def with_nodes(frame: pd.DataFrame, rows: Iterable[Step | Link]) -> pd.DataFrame:
    """Only the steps of an ONNX file have the `node` column."""
    if any(nodes := [row.site.node for row in rows]):
        frame.insert(list(frame).index("module") + 1, "node", pd.Series(nodes, dtype=_TEXT))
    return frame


def place_cells(site: Site) -> tuple[str, int | None]:
    return site.file, site.line or None


def statistics_cells(stats: Statistics | None) -> Sequence[float | None]:
    return stats or (math.nan, math.nan, math.nan, math.nan, None, None)


def _value_cells(value: Value | None) -> tuple[Any, ...]:
    if value is None:
        return None, "", "", *statistics_cells(None)
    shape = None if value.shape is None else tuple(value.shape)
    return shape, dtype_text(value.dtype), str(value.device), *statistics_cells(value.stats)
