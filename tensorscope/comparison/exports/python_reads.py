"""Runs a PyTorch model, and logs each time that it reads a tensor or its size into Python.

A tracing exporter cannot follow a value there, so it keeps what its example gave. To test whether
that explains a difference, a run can be handed other answers than its tensors hold.
"""

import copy
import linecache
import math
import re
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from tensorscope.comparison.backends.output_tensors import output_tensors
from tensorscope.comparison.exports.size_conditions import Condition, Conditions, conditions_at
from tensorscope.comparison.metrics.distance import on_cpu
from tensorscope.record.op_traits import ELEMENTWISE, FACTORIES, VALUE_READS
from tensorscope.record.steps import Record, Site, Step, Value
from tensorscope.record.value_sizes import ValueSized
from tensorscope.replay.isolated_run import isolated_run, silence_warnings
from tensorscope.replay.snapshot import CallSnapshot
from tensorscope.torch_compat import internals
from tensorscope.torch_compat.global_state import Modes
from tensorscope.torch_compat.nesting import Arguments, tensors_in
from tensorscope.torch_compat.patches import disable_attention_fast_path
from tensorscope.tracing.meter import Meter
from tensorscope.tracing.observer import Observer, Stopped
from tensorscope.tracing.ops import identify
from tensorscope.tracing.sites import Sites, is_librarys, site_at
from tensorscope.tracing.source import expression
from tensorscope.tracing.statistics import is_readable
from tensorscope.tracing.tracer import Tracer

_SIZES = ("shape", "size", "numel", "nelement", "len")
_ARRAYS = ("numpy", "array")
_COPIES = ("data", "tensor", "as_tensor", "new_tensor")
_SEEKING = {"isnan": math.nan, "isfinite": math.nan, "isinf": math.inf}
_OFFSETS = {"eq": 0, "ne": 0, "gt": 1, "ge": 1, "lt": -1, "le": -1}  # to a number that passes
_CONVERSION = re.compile(r"\b(int|float|range|(math|np|numpy)\.\w+)\([^()]*(\([^()]*)?$")
_GENERATING = ("namedtuple_", "tensorscope.")
_RUNAWAY = 10  # times the first run's length: made-up inputs can keep a loop from ending
_SLACK = 2000
_MAX_TURNS = 64  # for which one line's conditions are logged


class Place(NamedTuple):
    """An expression that reads. It may do so many times in a run."""

    file: str
    line: int
    offset: int
    op: str


Answers = Mapping[tuple[Place, int], Any]  # by the place, and how often it has read before


@dataclass(frozen=True, eq=False)
class Read:
    """One value that went from a tensor into Python.

    Attributes:
        step: How many steps had run.
        inputs: The names of the inputs whose values it depends on.
    """

    key: tuple[Place, int]
    site: Site
    module: str
    step: int
    answer: Any
    inputs: frozenset[str]

    @property
    def place(self) -> Place:
        return self.key[0]

    @property
    def kind(self) -> Literal["branch", "number", "array", "copy", "size"]:
        if self.place.op in _COPIES:
            return "copy"
        if self.place.op in (*_SIZES, *_ARRAYS):
            return "size" if self.place.op in _SIZES else "array"
        return "branch" if isinstance(self.answer, bool) else "number"

    @property
    def is_lost_by_tracing(self) -> bool:
        """A tracer follows a size for as long as it goes only into arithmetic and torch's ops."""
        if self.kind != "size" or self.place.op == "len":
            return True
        node = expression(self.site)
        before = linecache.getline(self.site.file, node.lineno)[: node.col_offset] if node else ""  # type: ignore[attr-defined]
        return bool(_CONVERSION.search(before))

    def has_answer_of(self, other: "Read") -> bool:
        if self.kind == "copy":
            return torch.equal(self.answer, other.answer)
        if self.kind == "array":
            return np.array_equal(self.answer, other.answer, self.answer.dtype.kind == "f")
        return repr(self.answer) == repr(other.answer)


class Line(NamedTuple):
    """A line of the user's that ran, in this module and after this many steps."""

    site: Site
    module: str
    step: int


@dataclass
class LoggedRun:
    """`outputs` is None if the model raised, or was ended early. `read_by_torch` has the inputs
    behind a tensor that an op may take as a plain number, as `x.roll(n)` does."""

    record: Record = field(default_factory=Record)
    outputs: Mapping[str, torch.Tensor] | None = None
    reads: dict[tuple[Place, int], Read] = field(default_factory=dict)
    lines: list[Line] = field(default_factory=list)
    conditions: dict[tuple[CodeType, int], Condition] = field(default_factory=dict)
    read_by_torch: set[str] = field(default_factory=set)
    raised: bool = False

    @property
    def path(self) -> list[tuple[str, Site]]:
        return [(x.op, x.site) for x in self.record.steps]

    @property
    def work(self) -> int:
        """About how many elements it computes, with the scores that a fused attention hides."""
        outputs = ((step.op, x) for step in self.record.steps for x in step.outputs if x.numel)
        return sum(
            x.numel * (max(x.shape) // x.shape[-1] if "attention" in op and x.shape else 1)
            for op, x in outputs
        )

    @property
    def turning_answers(self) -> dict[Place, float]:
        """For each number that is read and then compared, one that goes the other way."""
        numbers = (x for x in self.reads.values() if x.inputs and type(x.answer) in (int, float))
        found = ((x, y.turning(x.answer)) for x in numbers for y in self.conditions.values())
        return {read.place: answer for read, answer in found if answer is not None}

    @property
    def size_conditions(self) -> Conditions:
        """Its conditions, but for those on a float that was read from the inputs."""
        read = {x.answer for x in self.reads.values() if x.inputs and type(x.answer) is float}
        return {key: x for key, x in self.conditions.items() if read.isdisjoint((x.left, x.right))}

    @property
    def sought(self) -> list[float]:
        """What the model looks for: a token's id, a step past a limit, NaN in an input."""
        found: list[float] = [x for x in self.turning_answers.values() if isinstance(x, int)]
        for step in self.record.steps:
            if step.op in _SEEKING and step.operands[0].origin == "input":
                found.append(_SEEKING[step.op])
            elif step.op in _OFFSETS and not step.operands[0].dtype.is_floating_point:
                offset = _OFFSETS[step.op]
                if not offset or step.operands[0].numel == 1:
                    found += [x + offset for x in step.args if type(x) is int]
        return list(dict.fromkeys(found))

    def changed_since(self, other: "LoggedRun") -> list[Read]:
        """Its reads that got another answer in the other run."""
        both = ((x, other.reads.get(key)) for key, x in self.reads.items())
        return [x for x, y in both if y is not None and not x.has_answer_of(y)]


class ReadLogger:
    """Runs one model on any inputs, each time from the same state."""

    def __init__(
        self, model: Callable[..., Any], prepare: Callable[[Arguments], Arguments]
    ) -> None:
        self._model, self._prepare = model, prepare
        self._needs_grad = False
        self._limit: int | None = None  # on steps and reads together

    def first_run(self, arguments: Arguments) -> LoggedRun:
        logged = self.run(arguments, by_line=True)
        if logged.raised:
            self._needs_grad = True
            logged = self.run(arguments, by_line=True)
        self._limit = _RUNAWAY * (len(logged.record.steps) + len(logged.reads)) + _SLACK
        return logged

    def run(
        self,
        arguments: Arguments,
        answers: Answers | None = None,
        watched: Sequence[Read] = (),
        by_line: bool = False,
        measured: bool = False,
    ) -> LoggedRun:
        """Make one call.

        Args:
            arguments: As the user would give them.
            answers: What these reads get, whatever their tensors hold.
            watched: Reads of another run. This one ends once it has repeated them all.
            by_line: Whether to log the user's lines as they run, and their conditions.
            measured: Whether to take the statistics of each step.
        """
        lineage, meter = _Lineage(), Meter(defer=False) if measured else None
        with isolated_run([lineage], names=self._model, meter=meter) as run:
            undo, logged = run.isolation.undo, LoggedRun(run.record)
            logged.read_by_torch = lineage.read_by_torch
            mode = _ReadMode(run.tracer, lineage, logged, answers or {}, watched, self._limit)
            disable_attention_fast_path(undo)
            silence_warnings(undo)
            replace(Modes.now(), grad=self._needs_grad, inference=False).enter(undo)
            try:
                snapshot = CallSnapshot.take(self._model, *self._prepare(arguments))
                undo.callback(internals.set_function_modes, internals.function_modes())
                internals.set_function_modes([*internals.function_modes(), mode])
                if by_line:
                    undo.callback(sys.settrace, sys.gettrace())
                    sys.settrace(mode.enters_frame)
                logged.outputs = readable_outputs(run.call(snapshot))
            except Stopped:
                pass
            except Exception:
                logged.raised = True
        return logged


def readable_outputs(output: Any) -> dict[str, torch.Tensor]:
    found = output_tensors(output).tensors.items()
    return {label: on_cpu(x).clone() for label, x in found if is_readable(x) and not x.is_nested}


def _copied(answer: Any) -> Any:
    return answer.clone() if isinstance(answer, torch.Tensor) else copy.copy(answer)


class _Lineage(Observer):
    """Knows which inputs each value comes from, and whether their values set its size."""

    def __init__(self) -> None:
        self._inputs: dict[Value, frozenset[str]] = {}
        self.value_sized, self.read_by_torch = ValueSized(), set[str]()

    def inputs_behind(self, value: Value) -> frozenset[str]:
        if value not in self._inputs:
            own = frozenset([value.name] if value.origin == "input" else ())
            earlier = self.inputs_behind(value.before) if value.before else frozenset()
            self._inputs[value] = own | earlier
        return self._inputs[value]

    def after_op(self, tracer: Tracer, step: Step, arguments: Arguments, result: Any) -> Any:
        inputs = frozenset().union(*map(self.inputs_behind, step.operands))
        self._inputs.update(dict.fromkeys(step.outputs, inputs))
        self.value_sized.note(step)
        if step.op not in ELEMENTWISE and step.op not in _OFFSETS:
            numbers = (x for x in step.operands[step.op not in FACTORIES :] if x.shape == ())
            self.read_by_torch.update(*map(self.inputs_behind, numbers))
        return result


class _ReadMode(TorchFunctionMode):
    """Sits under the tracer, which hands it every call as it makes it."""

    def __init__(
        self,
        tracer: Tracer,
        lineage: _Lineage,
        logged: LoggedRun,
        answers: Answers,
        watched: Sequence[Read],
        limit: int | None,
    ) -> None:
        super().__init__()
        self._tracer, self._lineage, self._logged = tracer, lineage, logged
        self._answers, self._limit, self._sites = answers, limit, Sites()
        self._counts: Counter[Place] = Counter()
        self._turns: Counter[tuple[str, int]] = Counter()
        self._to_repeat = {x.key: x for x in watched}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        answer, tracer, logged = func(*args, **(kwargs or {})), self._tracer, self._logged
        op, frame = identify(func), sys._getframe(1)
        tensors = [x for x in args if isinstance(x, torch.Tensor)]
        if op.name in _COPIES[1:]:  # of a list, whose elements torch reads as Python numbers
            tensors = [x for y in args if isinstance(y, list | tuple) for _, x in tensors_in(y)]
        if op.name in (*_ARRAYS, *_COPIES) or func is torch.Tensor.__index__:
            is_read = bool(tensors) and frame.f_code.co_name == "<op>"  # the tracer's call of an op
        else:
            is_query = op.name in _SIZES or (op.name in VALUE_READS and not op.cast)
            is_read = is_query and not tracer.paused
        if self._limit and len(logged.record.steps) + len(logged.reads) > self._limit:
            self._limit = None
            raise Stopped
        if not is_read:
            return answer
        site = self._sites.users(frame)
        place = Place(site.file, site.line, site.offset, op.name)
        key = place, self._counts[place]
        self._counts[place] += 1
        answer = _copied(self._answers[key]) if key in self._answers else answer
        values = list(map(tracer.flow.read, tensors))
        if op.name in _COPIES and not any(map(self._lineage.inputs_behind, values)):
            return answer  # a weight's `.data`, which is not worth a copy
        if op.name in _SIZES:
            values = list(filter(self._lineage.value_sized.holds, values))
        inputs = frozenset().union(*map(self._lineage.inputs_behind, values))
        steps = len(logged.record.steps)
        read = logged.reads[key] = Read(key, site, tracer.path, steps, _copied(answer), inputs)
        if (earlier := self._to_repeat.get(key)) and earlier.has_answer_of(read):
            del self._to_repeat[key]
            if not self._to_repeat:
                raise Stopped
        return answer

    def enters_frame(self, frame: FrameType, event: str, arg: object) -> Any:
        # The methods of a named tuple or a dataclass have a file name that belongs to no library.
        is_generated = str(frame.f_globals.get("__name__")).startswith(_GENERATING)
        is_others = self._tracer.paused or is_generated or is_librarys(frame)
        return None if is_others else self._runs_line

    def _runs_line(self, frame: FrameType, event: str, arg: object) -> Any:
        if event == "line":
            site, steps = site_at(frame, frame.f_lineno, frame.f_lasti), self._logged.record.steps
            self._logged.lines.append(Line(site, self._tracer.path, len(steps)))
            self._turns[site.file, site.line] += 1
            if (turn := self._turns[site.file, site.line]) <= _MAX_TURNS:
                self._logged.conditions |= {(x, turn): y for x, y in conditions_at(frame, site)}
        return self._runs_line
