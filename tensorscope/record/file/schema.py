"""The tables of a file, and what each column may hold.

A table is stored by columns, which compress well and are quick to check. Its columns here are in
the order of the cells in a row. To add one, append it with a `default` for older files.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

FileRow = tuple[Any, ...]
Tables = Mapping[str, Sequence[FileRow]]
_REQUIRED: Any = object()


@dataclass(frozen=True)
class Column:
    types: tuple[type, ...]
    rows_of: str = ""  # its numbers are rows of this table
    many: bool = False  # each cell is a list
    nullable: bool = False
    signed: bool = False
    default: Any = _REQUIRED  # of every cell, in a file that lacks the column

    @property
    def or_null(self) -> "Column":
        return replace(self, nullable=True)

    @property
    def each(self) -> "Column":
        return replace(self, many=True)


def _row_of(table: str) -> Column:
    return Column((int,), table)


TEXT, FLAG, COUNT = Column((str,)), Column((bool,)), Column((int,))
NUMBER = Column((float, int, str))  # the text is "nan", "inf" or "-inf", which JSON lacks
_SIZES, _STEP = COUNT.each.or_null, COUNT.or_null
_SITE, _VALUE, _STATISTICS = _row_of("sites"), _row_of("values"), _row_of("statistics")


def _texts(*names: str) -> dict[str, Column]:
    return dict.fromkeys(names, TEXT)


SCHEMA: dict[str, dict[str, Column]] = {
    "run": {
        "name": TEXT,
        "seconds": NUMBER,
        "complete": FLAG,
        "notes": TEXT.each,
        "results": _VALUE.each,
        "differentiated": FLAG,
        "budget": COUNT,
    },
    "gaps": _texts("kind", "text"),
    "error": _texts("type", "module", "base", "message", "traceback"),
    "sites": {"file": TEXT, "line": COUNT, "node": TEXT, "label": TEXT, "text": TEXT}
    | {"in_library": replace(FLAG.or_null, default=None)}
    | {"caller": replace(_SITE.or_null, default=None)}
    | {"starts_run": replace(FLAG, default=False)},
    "lines": _texts("file", "label")
    | {"line": COUNT}
    | _texts("text", "shapes")
    | {"step": _row_of("steps").or_null},
    "statistics": dict.fromkeys(("min", "max", "mean", "std"), NUMBER)
    | {"nan": COUNT, "inf": COUNT},
    "types": {"shape": _SIZES, "dtype": TEXT, "device": TEXT, "stride": _SIZES},
    "values": {
        "type": _row_of("types"),
        "step": _STEP,
        "position": COUNT.or_null,
        "statistics": _STATISTICS.or_null,
        "origin": TEXT,
        "name": TEXT,
        "before": _VALUE.or_null,
        "replaced_at": TEXT,
    },
    "calls": {
        "module": TEXT,
        "class": TEXT,
        "parent": _row_of("calls").or_null,
        "listed": FLAG,
        "training": FLAG,
        "builtin": FLAG,
        "start": COUNT,
        "stop": _STEP,
        "inputs": _VALUE.each,
        "output": _VALUE.or_null,
        "failed": FLAG,
        "seconds": NUMBER,
    },
    "attributes": {"named": Column((dict,))},
    "steps": {
        "op": TEXT,
        "call": _row_of("calls").or_null,
        "site": _SITE,
        "attributes": _row_of("attributes"),
        "inputs": _VALUE.each,
        "outputs": _VALUE.each,
        "seconds": NUMBER,
        "failed": FLAG,
        "gradient": _STATISTICS.or_null,
        **dict.fromkeys(("memory", "allocated"), replace(COUNT.or_null, default=None)),
    },
    "operands": {"name": TEXT, "shape": _SIZES, "dtype": TEXT, "device": TEXT}
    | {"marked": Column((int, str), many=True)},
    "links": {"step": _STEP, "op": TEXT, "module": TEXT, "site": _SITE, "shape": _SIZES}
    | {"dtype": TEXT, "axis": replace(_STEP, signed=True), "effect": TEXT},
    "findings": {
        **_texts("severity", "check", "description", "details"),
        "step": _STEP,
        "op": TEXT,
        "module": TEXT,
        "site": _SITE,
        "hint": TEXT,
        "operands": _row_of("operands").each,
        "cause": TEXT,
        "cause_step": _STEP,
        "origin": TEXT,
        "lineage": _row_of("links").each,
        "cause_hint": TEXT,
        "iteration": replace(COUNT.or_null, default=None),
    },
    "parameters": {"name": TEXT, "shape": _SIZES, "dtype": TEXT, "bytes": COUNT, "device": TEXT}
    | {"statistics": _STATISTICS.or_null},
    "gradients": {"parameter": TEXT, "shape": COUNT.each, "status": TEXT}
    | {"statistics": _STATISTICS.or_null, "norm": NUMBER.or_null},
    "arrays": {"dtype": TEXT, "shape": COUNT.each},
    "tensors": {"name": TEXT, "on": TEXT, "position": COUNT, "tap": FLAG}
    | {"type": _row_of("types").or_null, "form": TEXT, "arrays": _row_of("arrays").each},
}


def encoded(tables: Tables) -> dict[str, dict[str, Sequence[Any]]]:
    document: dict[str, dict[str, Sequence[Any]]] = {}
    for table, rows in tables.items():
        columns = document[table] = {}
        for index, (name, column) in enumerate(SCHEMA[table].items()):
            cells = [row[index] for row in rows]
            if float in column.types:
                cells = [x if x is None or math.isfinite(x) else str(x) for x in cells]
            columns[name] = cells
    return document


def decoded(document: Mapping[str, Any]) -> dict[str, list[FileRow]]:
    """The rows of each table, checked. Tables and columns from later releases are passed over."""
    stored = {table: document.get(table, {}) for table in SCHEMA}
    lengths = {
        table: max((len(stored[table].get(name, ())) for name in columns), default=0)
        for table, columns in SCHEMA.items()
    }
    tables = {}
    for table, columns in SCHEMA.items():
        cells = []
        for name, column in columns.items():
            absent = [] if column.default is _REQUIRED else [column.default] * lengths[table]
            try:
                cells.append(_checked(stored[table].get(name, absent), column, table, lengths))
            except ValueError as error:
                raise ValueError(f"the column {table}.{name} {error}") from None
        tables[table] = list(zip(*cells, strict=True))
    return tables


def _checked(cells: Any, column: Column, table: str, lengths: Mapping[str, int]) -> list[Any]:
    if type(cells) is not list or len(cells) != lengths[table]:
        raise ValueError("lacks some cells")
    items = [x for x in cells if x is not None] if column.nullable else cells
    if column.many:
        _require_types(items, (list,))
        items = list(itertools.chain.from_iterable(items))
    _require_types(items, column.types)
    if column.types == (int,) and items and not column.signed:
        limit = lengths[column.rows_of] if column.rows_of else 2**63
        if min(items) < 0 or max(items) >= limit:
            raise ValueError("holds a number that is out of range")
    if column.many:
        return [x if x is None else tuple(x) for x in cells]
    return [x if x is None else float(x) for x in cells] if float in column.types else cells


def _require_types(items: list[Any], types: tuple[type, ...]) -> None:
    if strays := set(map(type, items)).difference(types):
        raise ValueError(f"holds a {strays.pop().__name__}")
