"""Records chosen steps of a replay as statements.

The record has too little for that: no tensors, no modes, and no large or stateful arguments. Any
tensor that no chosen step made is copied when it is first read, so every choice of steps gives
code that runs.
"""

import functools
import weakref
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from tensorscope.errors import ReplayError
from tensorscope.extraction.statements import CapturedTensor, OpStatement, Variable
from tensorscope.extraction.torch_calls import torch_path
from tensorscope.record.function_steps import FunctionStep
from tensorscope.record.steps import ModuleCall, Step, Value
from tensorscope.replay.follower import Follower
from tensorscope.replay.replayer import Replay, Replayer
from tensorscope.replay.verifier import check_repeats, live_operands
from tensorscope.torch_compat.custom_functions import is_checkpoint
from tensorscope.torch_compat.global_state import Modes
from tensorscope.torch_compat.internals import no_torch_function, storage_key
from tensorscope.torch_compat.nesting import Arguments, main_tensors, mapped, tensors_in
from tensorscope.torch_compat.patches import inline_reentrant_checkpoints
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.tracing.observer import Observer
from tensorscope.tracing.ops import Op, identify
from tensorscope.tracing.statistics import statistics
from tensorscope.tracing.tracer import Tracer


class OpRecorder(Observer):
    """Records chosen steps as statements. A subclass ends the replay once it has what it needs."""

    opens_custom_functions = False

    def __init__(self, replayer: Replayer, chosen: Collection[int]) -> None:
        self.replayer, self.chosen = replayer, chosen
        self.statements: list[OpStatement] = []
        self.aliased_write: Step | None = None  # it wrote to memory that two variables share unseen
        self.known: dict[Value, Variable] = {}  # by the replay's values and by the trace's
        self.pending: OpStatement | None = None  # of the op that is running
        self._ran: dict[int, OpStatement] = {}  # by the replay's step numbers
        self._function: tuple[FunctionStep, OpStatement] | None = None  # one that is recorded whole
        self._written: set[int] = set()  # the storages that its ops have written to
        self._hands_on = False  # the running step is the end of one that is not
        self._by_memory: dict[object, tuple[weakref.ref[torch.Tensor], Variable]] = {}

    def statement_recorded(
        self, tracer: Tracer, statement: OpStatement, made: list[torch.Tensor]
    ) -> None:
        """`made` has the tensor of each variable in `statement.makes`."""

    def replaying(
        self, undo: UndoStack, steps: Iterable[int], grad: bool, calls: Collection[ModuleCall] = ()
    ) -> Replay:
        """A replay of the outermost calls and lone ops that have these steps, and of these calls.

        Enter it inside the block of `undo`, which holds the patches that it needs.
        """
        replayer = self.replayer
        if not replayer.record.complete:
            raise ReplayError("This trace stopped at the limit of steps, so it cannot be replayed.")
        wanted = set(steps)
        stop = len(replayer.record.steps)
        segments = [
            segment
            for segment in replayer.tape.segments
            if segment.call in calls
            or not wanted.isdisjoint(range(segment.start, min(segment.steps.stop, stop)))
        ]
        undo.callback(self._by_memory.clear)  # `swap_tensors` refuses a weak reference
        inline_reentrant_checkpoints(undo)
        return replayer.replaying(segments, observers=[self], grad=grad, purpose="replay")

    @property
    def is_in_whole_function(self) -> bool:
        """Whether a custom autograd function is running that will be one statement."""
        return self._function is not None

    def position(self, tracer: Tracer) -> int:
        """The number in the user's trace of the step that is running, or else of the next."""
        return next(x for x in tracer.observers if isinstance(x, Follower)).position

    def variable(
        self, tracer: Tracer, tensor: torch.Tensor, original: Value | None = None, hint: str = ""
    ) -> Variable:
        """`original` is what the user's trace had in this tensor's place."""
        value = tracer.flow.read(tensor)
        if value not in self.known:
            # Each call in a `with` body gets its own copy of a tensor that they shared.
            same = self.known.get(original) if original else None
            self.known[value] = (
                same
                or self._written_through_view(value)
                or self._same_elements(value, tensor)
                or self._from_outside(tracer, tensor, original or value, hint)
            )
            self._remember(tensor, self.known[value])
        if original:
            self.known[original] = self.known[value]
        return self.known[value]

    def statement(self, tracer: Tracer, step: Step, func: Any, arguments: Arguments) -> OpStatement:
        reads: list[Variable] = []

        def frozen(item: torch.Tensor | torch.Generator) -> object:
            if isinstance(item, torch.Generator):
                return item.clone_state()
            reads.append(self.variable(tracer, item))
            return reads[-1]

        kinds = (torch.Tensor, torch.Generator)
        templates = mapped(arguments, kinds, frozen, objects=False, copy_all=True)
        return OpStatement(step, func, templates, reads, Modes.now())

    def function_starts(self, tracer: Tracer, step: FunctionStep, arguments: Arguments) -> None:
        original = self._whole_functions.get(self.position(tracer))
        if self._function is None and original is not None and original.func is step.func:
            with no_torch_function():
                operands = live_operands(step, arguments)
                for value, (_, tensor) in zip(original.operands, operands, strict=False):
                    self.variable(tracer, tensor, value)
                statement = self.statement(tracer, original, step.func, arguments)
            statement.modes, statement.drawn = step.modes, _generator_states()
            self._function = step, statement

    def before_write(self, tracer: Tracer, tensors: Sequence[torch.Tensor]) -> None:
        if self._function is not None:
            self._written.update(map(storage_key, tensors))

    def op_starts(self, tracer: Tracer, step: Step, op: Op, arguments: Arguments) -> None:
        self.pending, self._hands_on = None, False
        if self._function is not None:
            function, statement = self._function
            self._ran[step.index] = statement
            if step is function:
                self.pending, self._function = statement, None
                statement.writes = {
                    self.known[value].root
                    for value, x in live_operands(step, arguments)
                    if value in function.overwritten or storage_key(x) in self._written
                }
                self._written.clear()
            return
        if (position := self.position(tracer)) not in self.chosen:
            return
        original = self.replayer.record.steps[position]
        if isinstance(original, FunctionStep) and not original.is_kernel:
            self._hands_on = original.op == step.op
        elif original.op == step.op:  # or else it will turn out to be no step, as `numpy` does
            with no_torch_function():
                operands = live_operands(step, arguments)
                for value, (_, tensor) in zip(original.operands, operands, strict=False):
                    self.variable(tracer, tensor, value)
                self.pending = self.statement(tracer, original, step.func, arguments)
                self.pending.writes = {
                    self.variable(tracer, x).root for x in op.written(*arguments)
                }
                self.pending.drawn = _generator_states()

    def after_op(self, tracer: Tracer, step: Step, arguments: Arguments, result: Any) -> Any:
        if self._hands_on:
            with no_torch_function():
                self._hand_on(tracer, step, result)
        if (statement := self.pending) is None:
            return result
        self.pending, self._ran[step.index] = None, statement
        with no_torch_function():
            now = _generator_states()
            statement.drawn = {
                key: x for key, x in statement.drawn.items() if not x.equal(now[key])
            }
            made = self._assign(tracer, statement, arguments, result)
            if not made:  # `x[0] = 1` returns nothing, and the record has `x` as its output
                made = identify(step.func).written(*arguments)
                statement.makes = [self.variable(tracer, x) for x in made]
            self.known.update(zip(statement.step.outputs, statement.makes, strict=False))
            self.statement_recorded(tracer, statement, made)
        return result

    def _assign(
        self, tracer: Tracer, statement: OpStatement, arguments: Arguments, result: Any
    ) -> list[torch.Tensor]:
        operands = [tensor for _, tensor in tensors_in(arguments, objects=False)]
        pairs = list(zip(operands, statement.reads, strict=False))
        same = {id(tensor): variable for tensor, variable in pairs}
        roots = {storage_key(tensor): variable.root for tensor, variable in pairs}
        made: list[torch.Tensor] = []

        def assign(tensor: torch.Tensor) -> Variable:
            value, base = tracer.flow.read(tensor), roots.get(storage_key(tensor))
            is_written = id(tensor) in same and base in statement.writes
            variable = (
                same[id(tensor)] if is_written else Variable(_hint(statement.step), value, base)
            )
            self.known[value] = variable
            self._remember(tensor, variable)
            statement.makes.append(variable)
            made.append(tensor)
            return variable

        statement.result = mapped(result, torch.Tensor, assign, objects=False)
        if not made:
            for tensor, variable in pairs:
                self.known[tracer.flow.read(tensor)] = variable
        self.statements.append(statement)
        return made

    def _hand_on(self, tracer: Tracer, step: Step, result: Any) -> None:
        """The results of a function that was recorded op by op keep their variables."""
        original = self.replayer.record.steps[self.position(tracer)]
        statement = OpStatement(original, step.func, ((), {}), [], Modes.now())
        made, returned = main_tensors(result), step.operands[-len(step.outputs) :]
        for old, new, tensor, value in zip(
            returned, step.outputs, made, original.outputs, strict=True
        ):
            if old in self.known:
                self.known[new] = self.known[old]
            statement.makes.append(self.variable(tracer, tensor, value))
        self.statement_recorded(tracer, statement, made)

    @functools.cached_property
    def _whole_functions(self) -> dict[int, FunctionStep]:
        """The chosen custom functions that become one statement, by their first step. Their ops
        alone would lose their gradient and their kernels."""
        steps = (self.replayer.record.steps[index] for index in sorted(self.chosen))
        return {
            step.start: step
            for step in steps
            if isinstance(step, FunctionStep)
            and not (step.is_kernel or is_checkpoint(step.func) or self.opens_custom_functions)
        }

    def _written_through_view(self, value: Value) -> Variable | None:
        """The variable of a tensor that a statement has changed by writing to another."""
        if value.before is None or value.replaced_at or value.step not in self._ran:
            return None
        writer = self._ran[value.step]
        variable = next((self.known[x] for x in value.history() if x in self.known), None)
        if variable is not None and variable.root in writer.writes:
            return variable
        self.aliased_write = writer.step
        return None

    def _remember(self, tensor: torch.Tensor, variable: Variable) -> None:
        self._by_memory[_memory_key(tensor)] = weakref.ref(tensor), variable

    def _same_elements(self, value: Value, tensor: torch.Tensor) -> Variable | None:
        """Once TorchScript is warm, its ops get detached aliases of its arguments."""
        same, variable = self._by_memory.get(_memory_key(tensor), (lambda: None, None))
        is_unknown = value.step is None and not value.origin and not value.replaced_at
        return variable if is_unknown and same() is not None else None

    @functools.cached_property
    def _has_aten_ops(self) -> bool:
        paths = (torch_path(func) or "" for func in {x.func for x in self.replayer.record.steps})
        return any(path.startswith("torch.ops.aten.") for path in paths)

    @functools.cached_property
    def _parameters(self) -> dict[object, tuple[str, torch.Tensor]]:
        named = self.replayer.names.parameters()
        return {_memory_key(x): (name, x) for name, x in named if not is_lazy(x)}

    def _from_outside(
        self, tracer: Tracer, tensor: torch.Tensor, value: Value, hint: str
    ) -> Variable:
        origin, name = tracer.flow.locate(tensor)
        first = next((x for x in value.history() if x.replaced_at), [*value.history()][-1])
        if origin not in ("parameter", "buffer"):
            origin, name = first.origin if first.step is None else "input", first.name
        if self._has_aten_ops:  # it may be TorchScript's alias of a parameter, or of a result
            if entry := self._parameters.get(_memory_key(tensor)):
                origin, (name, tensor) = "parameter", entry
            origin = origin or "input"
        if first.step is not None and origin == "input":
            name = "replaced" if first.replaced_at else _hint(self._producer(tracer, first))
        if value.position is not None:
            check_repeats(f"step {value.step}", value, statistics(tensor))
        captured = CapturedTensor.of(tensor, origin)
        return Variable(hint or name or origin or "constant", value, captured=captured)

    def _producer(self, tracer: Tracer, value: Value) -> Step:
        """The value may be the replay's own, whose steps have other numbers."""
        index, replayed = value.step or 0, tracer.record.steps
        if index < len(replayed) and value in replayed[index].outputs:
            return replayed[index]
        return self.replayer.record.steps[index]


def _generator_states() -> dict[str, torch.Tensor]:
    cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return {"cpu": torch.get_rng_state(), **{f"cuda:{at}": x for at, x in enumerate(cuda)}}


def _memory_key(tensor: torch.Tensor) -> object:
    if tensor.layout is not torch.strided or tensor.is_nested:
        return id(tensor)
    return storage_key(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _hint(step: Step) -> str:
    """What a layer of torch's makes is called after the layer, and anything else after its op."""
    if isinstance(step, FunctionStep):  # the code names its class too
        return f"{step.op.lower()}_result"
    layer = step.module.rpartition(".")[2] if step.call and step.call.builtin else ""
    return layer if layer.isidentifier() else step.op
