"""Turns a file's tables into a trace again."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, TypeVar, cast

import torch

from tensorscope.errors import ReplayError
from tensorscope.record.collector import collector_paused
from tensorscope.record.file.arrays import dtype_named, from_arrays, read_array
from tensorscope.record.file.container import Container
from tensorscope.record.file.contents import (
    Contents,
    KeptTensor,
    Provenance,
    Raised,
    SavedLine,
    StoredTensor,
)
from tensorscope.record.file.inferred_gaps import inferred_gaps
from tensorscope.record.file.schema import FileRow, Tables, decoded
from tensorscope.record.findings import Cause, Finding, Link, Sketch
from tensorscope.record.gradients import Gradients, ParameterGradient
from tensorscope.record.graph import Attachment
from tensorscope.record.paths import is_in_packages
from tensorscope.record.steps import Excerpt, Gap, ModuleCall, Record, Statistics, Step, Value

T = TypeVar("T")


def read(path: Path) -> Contents:
    """Everything but the elements of kept tensors, which are read when they are asked for."""
    file = Container(path)
    with file.reading(), collector_paused():
        document = file.json("tables.json")
        return _Reader(file, decoded(document)).contents(has_gaps="gaps" in document)


def read_provenance(path: Path) -> Provenance:
    """From the header alone."""
    file = Container(path)
    with file.reading(), file.archive:
        return _provenance(file.header)


class _Reader:
    def __init__(self, file: Container, tables: Tables) -> None:
        self._file, self._tables = file, tables
        self._statistics = list(map(Statistics._make, tables["statistics"]))
        self._types = [
            (shape, dtype_named(dtype), _device_named(device), stride)
            for shape, dtype, device, stride in tables["types"]
        ]
        # A row can refer only to earlier ones of its table, so no file can hold a cycle.
        self._sites: list[Excerpt] = []
        self._sites += map(self._site, tables["sites"])
        self._values: list[Value] = []
        self._values += map(self._value, tables["values"])
        self._calls: list[ModuleCall] = []
        self._calls += map(self._call, tables["calls"])

    def contents(self, has_gaps: bool) -> Contents:
        tables, stats = self._tables, self._statistics
        ((name, seconds, complete, notes, results, differentiated, budget),) = tables["run"]
        calls = [call for call, row in zip(self._calls, tables["calls"], strict=True) if row[3]]
        results = [self._values[x] for x in results]
        parameters = [
            Attachment(name, "parameter", shape, dtype, size, device, _at(stats, summary))
            for name, shape, dtype, size, device, summary in tables["parameters"]
        ]
        raised = next((Raised(*row) for row in tables["error"]), None)
        record = Record(self._steps(), calls, results, list(notes), seconds, complete)
        stored = [Gap(*row) for row in tables["gaps"]]
        record.gaps = stored if has_gaps else inferred_gaps(record, self._calls, raised)
        repeated = {gap.text for gap in record.gaps}
        record.notes = [note for note in notes if note not in repeated]
        return Contents(
            name,
            record,
            list(map(self._finding, tables["findings"])),
            self._gradients() if differentiated else None,
            parameters,
            list(map(self._kept, tables["tensors"])),
            budget,
            raised,
            _provenance(self._file.header),
            list(map(SavedLine._make, tables["lines"])),
        )

    def _site(self, row: FileRow) -> Excerpt:
        file, line, node, label, text, in_library, caller, starts_run = row
        if in_library is None:  # an older file, which has no paths either
            in_library = is_in_packages(file)
        place = file, line, None, 0, node, in_library, _at(self._sites, caller)
        return Excerpt(*place, label, text, starts_run=starts_run)

    def _value(self, row: FileRow) -> Value:
        kind, step, position, stats, origin, name, before, replaced_at = row
        stats, before = _at(self._statistics, stats), _at(self._values, before)
        return Value(*self._types[kind], step, position, stats, origin, name, before, replaced_at)

    def _call(self, row: FileRow) -> ModuleCall:
        path, kind, parent, _, training, builtin, start, stop, inputs, output, failed, seconds = row
        call = ModuleCall(path, kind, _at(self._calls, parent), training, builtin, start, stop)
        call.args, call.output = tuple(self._values[x] for x in inputs), _at(self._values, output)
        call.failed, call.seconds = failed, seconds
        return call

    def _steps(self) -> list[Step]:
        """A step's arguments are its tensors, and its keywords are all the rest, by name."""
        named = [
            {k: _attribute(x) for k, x in row[0].items()} for row in self._tables["attributes"]
        ]
        value, steps = self._values.__getitem__, []
        for index, row in enumerate(self._tables["steps"]):
            op, call, site, attributes, inputs, outputs, seconds, failed, _, memory, allocated = row
            operands = list(map(value, inputs))
            args, kwargs, call = tuple(operands), named[attributes], _at(self._calls, call)
            step = Step(index, op, _function(op), args, kwargs, operands, call, self._sites[site])
            step.outputs, step.seconds, step.failed = tuple(map(value, outputs)), seconds, failed
            step.memory, step.allocated = memory, allocated
            steps.append(step)
        return steps

    def _gradients(self) -> Gradients:
        stats, steps = self._statistics, enumerate(self._tables["steps"])
        parameters = [
            ParameterGradient(name, shape, status, _at(stats, summary), norm)
            for name, shape, status, summary, norm in self._tables["gradients"]
        ]
        return Gradients({n: stats[row[8]] for n, row in steps if row[8] is not None}, parameters)

    def _finding(self, row: FileRow) -> Finding:
        severity, check, description, details, step, op, module, site, hint, *rest = row
        if severity not in ("error", "warning"):
            raise ValueError(f"a finding's severity is {severity!r}")
        operands, cause, cause_step, origin, lineage, cause_hint, iteration = rest
        return Finding(
            *(severity, check, description, details, step, op, module, self._sites[site], hint),
            tuple(map(self._sketch, operands)),
            Cause(cause, cause_step, origin, tuple(map(self._link, lineage)), cause_hint),
            iteration,
        )

    def _sketch(self, number: int) -> Sketch:
        name, shape, dtype, device, marked = self._tables["operands"][number]
        return Sketch(name, shape, dtype, device, frozenset(marked))

    def _link(self, number: int) -> Link:
        step, op, module, site, shape, dtype, axis, effect = self._tables["links"][number]
        return Link(step, op, module, self._sites[site], shape, dtype, axis, effect)

    def _kept(self, row: FileRow) -> KeptTensor:
        name, on, position, tap, kind, form, numbers = row
        if kind is None:
            return KeptTensor(name, on, position, tap, None)
        value, arrays = (
            Value(*self._types[kind]),
            [(n, *self._tables["arrays"][n]) for n in numbers],
        )
        load = functools.partial(_load, self._file, form, arrays, value)
        return KeptTensor(name, on, position, tap, StoredTensor(value, load))


def _load(file: Container, form: str, arrays: Sequence[FileRow], value: Value) -> torch.Tensor:
    with file.reading():
        parts = [
            read_array(file.archive, f"arrays/{number}", dtype_named(dtype), shape)
            for number, dtype, shape in arrays
        ]
        return from_arrays(form, parts, value)


def _at(rows: Sequence[T], number: int | None) -> T | None:
    return None if number is None else rows[number]


def _provenance(header: dict[str, Any]) -> Provenance:
    rank, size, iteration = header["rank"], header["world_size"], header["iteration"]
    if {type(rank), type(size), type(iteration or 0)} != {int} or not 0 <= rank < size:
        raise ValueError("its rank, world size or iteration makes no sense")
    known = Provenance(rank, size, iteration)
    optional = "job", "time", "loss", "stage", "moment", "findings_only"
    extras = {x: header[x] for x in optional if x in header}
    if any(type(given) is not type(getattr(known, key)) for key, given in extras.items()):
        raise ValueError("its header makes no sense")
    float(extras.get("loss") or 0)  # it raises here, and not when the ranks are shown
    return replace(known, **extras)


def _attribute(item: Any) -> Any:
    if isinstance(item, dict):
        return float(item["float"])
    return tuple(map(_attribute, item)) if isinstance(item, list) else item


def _device_named(name: str) -> torch.device:
    try:
        return torch.device(name)
    except RuntimeError:  # its plug-in is not installed here, and the views need only its name
        return cast(torch.device, name)


@functools.lru_cache(maxsize=4096)
def _function(op: str) -> Callable[..., Any]:
    def absent(*args: Any, **kwargs: Any) -> NoReturn:
        raise ReplayError(f"A saved trace has the name of {op}, but cannot run it.")

    absent.__name__ = op
    return absent
