"""Turns a trace into tables and arrays."""

import math
import zipfile
from collections.abc import Callable, Hashable, Mapping
from dataclasses import asdict, astuple, dataclass
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from tensorscope.record.file import container
from tensorscope.record.file.arrays import to_arrays, write_array
from tensorscope.record.file.contents import Contents, KeptTensor, StoredTensor
from tensorscope.record.file.schema import SCHEMA, FileRow, encoded
from tensorscope.record.findings import Finding, Link, Sketch
from tensorscope.record.graph import Attribute
from tensorscope.record.memory import memory_of
from tensorscope.record.notation import dtype_text, listed
from tensorscope.record.steps import Excerpt, ModuleCall, Site, Statistics, Step, Value


@dataclass(frozen=True)
class Describers:
    """What only the process that ran the model can tell."""

    excerpt: Callable[[Site], Excerpt]
    attributes: Callable[[Step], Mapping[str, Attribute]]
    tensor: Callable[[torch.Tensor], Value]


def write(path: Path, contents: Contents, describe: Describers) -> list[str]:
    """Return the notes on what could not be saved."""
    header = asdict(contents.provenance) | {"torch": str(torch.__version__)}
    with container.new_archive(path, header) as archive:
        tables = _Tables(describe)
        kept = tqdm(contents.kept, "Saving tensors", delay=2, leave=False, disable=None)
        lost = {x.name: None for x in kept if not tables.kept(x, archive)}
        notes = [f"The elements of {listed(lost)} could not be saved."] if lost else []
        tables.fill(contents, notes)
        container.write_json(archive, "tables.json", encoded(tables.rows))
    return notes


class _Tables:
    """Each method adds a thing unless it is there, and returns its row's number."""

    def __init__(self, describe: Describers) -> None:
        self.rows: dict[str, list[FileRow]] = {table: [] for table in SCHEMA}
        self._numbers: dict[str, dict[Hashable, int]] = {table: {} for table in SCHEMA}
        self._describe = describe
        self._listed: set[ModuleCall] = set()

    def fill(self, contents: Contents, notes: list[str]) -> None:
        record, gradients = contents.record, contents.gradients
        self._listed = set(record.calls)
        for call in record.calls:
            self._call(call)
        for step in tqdm(record.steps, "Saving steps", delay=2, leave=False, disable=None):
            self._step(step, gradients.steps.get(step.index) if gradients else None)
        for found in contents.findings:
            self._finding(found)
        for x in contents.parameters:
            row = (x.name, x.shape, x.dtype, x.bytes, x.location, self._statistics(x.summary))
            self._add("parameters", row)
        for y in gradients.parameters if gradients else ():
            self._add("gradients", (y.name, y.shape, y.status, self._statistics(y.stats), y.norm))
        if contents.raised:
            self._add("error", astuple(contents.raised))
        self.rows["lines"] += contents.lines
        for gap in record.gaps:
            self._add("gaps", astuple(gap))
        # A reader that passes over the `gaps` table still shows them, as notes.
        notes = [*(gap.text for gap in record.gaps), *record.notes, *notes]
        results = [self._value(x) for x in record.results]
        facts = (contents.name, record.seconds, record.complete, notes, results)
        self._add("run", (*facts, gradients is not None, contents.budget))

    def kept(self, kept: KeptTensor, archive: zipfile.ZipFile) -> bool:
        """Return whether it could be saved."""
        if (tensor := kept.tensor) is None:
            self._add("tensors", (*kept[:4], None, "", ()))
            return True
        if isinstance(tensor, StoredTensor):
            value, tensor = tensor.value, tensor.read()
        else:
            value = self._describe.tensor(tensor)
        form, arrays = to_arrays(tensor)
        numbers = [self._add("arrays", (dtype_text(x.dtype), x.shape)) for x in arrays]
        for number, array in zip(numbers, arrays, strict=True):
            with archive.open(f"arrays/{number}", "w", force_zip64=True) as file:
                write_array(file, array)
        if form:
            self._add("tensors", (*kept[:4], self._type(value), form, numbers))
        return bool(form)

    def _add(self, table: str, row: FileRow, key: Hashable = None) -> int:
        rows = self.rows[table]
        rows.append(row)
        if key is not None:
            self._numbers[table][key] = len(rows) - 1
        return len(rows) - 1

    def _step(self, step: Step, gradient: Statistics | None) -> None:
        place = (step.op, self._call(step.call), self._site(step.site), self._attributes(step))
        values = tuple(map(self._value, step.operands)), tuple(map(self._value, step.outputs))
        outcome = (step.seconds, step.failed, self._statistics(gradient))
        self._add("steps", (*place, *values, *outcome, memory_of(step), step.allocated))

    def _call(self, call: ModuleCall | None) -> int | None:
        number = self._numbers["calls"].get(call)
        if number is None and call is not None:
            row = (
                *(call.path, call.kind, self._call(call.parent), call in self._listed),
                *(bool(call.training), call.builtin, call.start, call.stop),
                *(tuple(map(self._value, call.operands)), self._value(call.output)),
                *(call.failed, call.seconds),
            )
            number = self._add("calls", row, call)
        return number

    def _value(self, value: Value | None) -> int | None:
        numbers, new = self._numbers["values"], []
        version = value
        while version is not None and version not in numbers:  # too long a chain for recursion
            new.append(version)
            version = version.before
        for x in reversed(new):
            facts = (self._type(x), x.step, x.position, self._statistics(x.stats), x.origin, x.name)
            self._add("values", (*facts, numbers.get(x.before), x.replaced_at), x)
        return numbers.get(value)

    def _type(self, value: Value) -> int:
        key = (value.shape, value.dtype, value.device, value.stride)
        if (number := self._numbers["types"].get(key)) is None:
            row = (value.shape, dtype_text(value.dtype), str(value.device), value.stride)
            number = self._add("types", row, key)
        return number

    def _statistics(self, stats: Statistics | None) -> int | None:
        if stats is None:
            return None
        number = self._numbers["statistics"].get(id(stats))  # a view shares its source's
        return self._add("statistics", stats, id(stats)) if number is None else number

    def _site(self, site: Site) -> int:
        numbers, new = self._numbers["sites"], []
        number = None
        for x in site.path():  # steps share their sites, and sites their callers
            only_starts = x.starts_run and x is not site
            if (number := numbers.get((id(x), only_starts))) is not None:
                break
            new.append((x, only_starts))
        for x, only_starts in reversed(new):
            key = (x.file, x.line, x.node, number, only_starts)
            if key not in numbers:
                excerpt = self._describe.excerpt(x)
                # A string or a list on the line that starts a run may well be its input.
                text = "" if only_starts and set(excerpt.text) & set("\"'[") else excerpt.text
                row = (x.file, x.line or 0, x.node, excerpt.label, text)
                self._add("sites", (*row, x.in_library, number, x.starts_run), key)
            number = numbers[id(x), only_starts] = numbers[key]
        return numbers[id(site), False]

    def _attributes(self, step: Step) -> int:
        named = self._describe.attributes(step)
        key = repr(named)  # which, unlike equality, tells 1 from 1.0 and True
        if (number := self._numbers["attributes"].get(key)) is None:
            number = self._add("attributes", ({k: _plain(x) for k, x in named.items()},), key)
        return number

    def _finding(self, found: Finding) -> None:
        cause = found.cause
        row = (
            *(found.severity, found.check, found.description, found.details),
            *(found.step, found.op, found.module, self._site(found.site), found.hint),
            *([self._operand(x) for x in found.operands], cause.text, cause.step, cause.origin),
            *([self._link(x) for x in cause.chain], cause.hint, found.iteration),
        )
        self._add("findings", row)

    def _operand(self, x: Sketch) -> int:
        return self._add(
            "operands", (x.name, x.shape, x.dtype, x.device, sorted(x.marked, key=str))
        )

    def _link(self, x: Link) -> int:
        site = self._site(x.site)
        return self._add(
            "links", (x.step, x.op, x.module, site, x.shape, x.dtype, x.axis, x.effect)
        )


def _plain(attribute: Attribute) -> Any:
    if isinstance(attribute, tuple):
        return [_plain(x) for x in attribute]
    if isinstance(attribute, float) and not math.isfinite(attribute):
        return {"float": str(attribute)}
    return attribute
