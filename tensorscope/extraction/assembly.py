"""Makes the parts of a function from a region, and checks that they reproduce the run."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from tensorscope.errors import ReplayError, UsageError, warn
from tensorscope.extraction.bodies import GeneratedBody, GuardError, ModuleCopyBody
from tensorscope.extraction.guards import without_idle_guards
from tensorscope.extraction.listing import FunctionListing, write_listing
from tensorscope.extraction.region_recorder import (
    RegionCall,
    RegionOutput,
    RegionRecorder,
    ran_fused,
)
from tensorscope.extraction.regions import Region, cluster_region
from tensorscope.extraction.statements import Guard, OpStatement, Variable, copied, needed, outside
from tensorscope.hooks.edits import Edits
from tensorscope.hooks.kept import Budget
from tensorscope.record.exceptions import message_of
from tensorscope.record.notation import listed, shortened
from tensorscope.record.op_traits import UNINITIALISED
from tensorscope.record.steps import Value
from tensorscope.replay.isolated_run import isolated_run
from tensorscope.replay.replayer import Replayer
from tensorscope.replay.snapshot import CallSnapshot
from tensorscope.replay.tape import Tape
from tensorscope.replay.verifier import statistics_difference
from tensorscope.torch_compat.global_state import Modes, inference_mode
from tensorscope.torch_compat.nesting import main_tensors
from tensorscope.tracing.module_names import Names
from tensorscope.tracing.source import place
from tensorscope.tracing.statistics import statistics


@dataclass(frozen=True)
class FunctionParts:
    """All that an extracted function is made from."""

    name: str
    body: nn.Module
    listing: FunctionListing
    examples: tuple[torch.Tensor, ...]
    outputs: tuple[Value, ...]
    attributes: dict[str, Any]


def assemble(replayer: Replayer, region: Region, name: str) -> FunctionParts:
    recorder = _record_region(replayer, region)
    if not recorder.outputs:
        raise UsageError(
            f"{region.title} gives no tensor. Choose some of its steps with outputs=[...]."
        )
    statements, outputs = _with_copies(recorder.statements, recorder.outputs)
    with inference_mode(False):
        if (entry := recorder.entry) and entry.module is not None:
            parts = _with_module_copy(name, recorder, entry, statements, outputs)
            if not _difference(parts, recorder):
                return parts
        parts = _with_generated_body(name, recorder, statements, outputs)
        if how := _difference(parts, recorder):
            raise ReplayError(
                f"The ops of {region.title} alone do not reproduce its result: {how}. Something "
                "that is no torch op takes part, such as a write through NumPy."
            )
    return parts


def flattened(body: nn.Module, examples: Sequence[torch.Tensor], name: str) -> nn.Module:
    """The ops that a body runs for these inputs, with none of the Python between them."""
    names, tape = Names(body), Tape(Edits(Budget(0)), has_body=False)
    with isolated_run([tape], names=names) as run:
        run.isolation.undo.callback(tape.close, run.tracer.flow)
        run.call(CallSnapshot.take(body, tuple(examples), {}))
    region = cluster_region(run.record, "", name)
    recorder = _record_region(Replayer(run.record, tape, names), region)
    assert recorder.entry is not None
    inputs, outputs = recorder.entry.variables, [output.variable for output in recorder.outputs]
    statements = needed(_guarded(recorder.statements, inputs, outputs), outputs)
    _warn_of_guards(name, statements)
    return GeneratedBody(write_listing(name, "", statements, inputs, outputs))


def _record_region(replayer: Replayer, region: Region) -> RegionRecorder:
    """Only with gradients on does it show where the model itself turns them off."""
    has_module = region.call is not None and region.call.kind
    had_gradients = all(segment.snapshot.modes.grad for segment in replayer.tape.segments)
    if not (has_module or had_gradients or ran_fused(replayer.record)):
        with suppress(ReplayError):  # the model may take another path with them
            return _recorded(replayer, region, grad=True)
    return _recorded(replayer, region, grad=False)


def _recorded(replayer: Replayer, region: Region, grad: bool) -> RegionRecorder:
    """Only a replay shows which values Python reads, so their steps may take a second one."""
    (recorder := RegionRecorder(replayer, region)).record(grad)
    if missing := recorder.missing_steps():
        (recorder := RegionRecorder(replayer, region, missing)).record(grad)
    return recorder


def _with_copies(
    statements: list[OpStatement], outputs: list[RegionOutput]
) -> tuple[list[OpStatement], list[Variable]]:
    """An output that a later statement overwrites is copied first."""
    last_write = {x: index for index, statement in enumerate(statements) for x in statement.writes}
    variables, copies = [], []
    for output in outputs:
        variable = output.variable
        if last_write.get(variable.root, -1) >= output.after:
            maker, clone = statements[output.after - 1], Variable("copy", variable.value)
            copy = OpStatement(
                maker.step, torch.Tensor.clone, ((variable,), {}), [variable], maker.modes
            )
            copies.append((output.after, replace(copy, result=clone, makes=[clone])))
            variable = clone
        variables.append(variable)
    statements = list(statements)
    for index, copy in sorted(copies, key=lambda pair: -pair[0]):
        statements.insert(index, copy)
    return statements, variables


def _with_module_copy(
    name: str,
    recorder: RegionRecorder,
    entry: RegionCall,
    statements: list[OpStatement],
    outputs: list[Variable],
) -> FunctionParts:
    assert entry.module is not None
    used = {*outside(statements, outputs), *recorder.read_by_python}
    inputs = [variable for variable in dict.fromkeys(entry.variables) if variable in used]
    written = {variable for statement in statements for variable in statement.writes}
    body = ModuleCopyBody(entry.module, entry.arguments, inputs, written, entry.modes)
    statements = _guarded(statements, inputs, outputs)
    listing = write_listing(name, recorder.region.title, statements, inputs, outputs)
    return _parts(name, recorder, body, listing, inputs)


def _with_generated_body(
    name: str, recorder: RegionRecorder, statements: list[OpStatement], outputs: list[Variable]
) -> FunctionParts:
    if (step := recorder.aliased_write) is not None:
        raise UsageError(
            f"Step {step.index} ({step.op}) writes to memory that two of this function's inputs "
            "would share. Start it before the view of that tensor is taken."
        )
    used = _used(statements, outputs)
    first = [*recorder.entry.variables] if recorder.entry else []
    first += [recorder.known[x] for x in recorder.region.inputs if x in recorder.known]
    rest = [x for x in used if x.captured and x.captured.origin == "input"]
    inputs = list(dict.fromkeys([*(x for x in first if x in used), *rest]))

    statements = needed(_guarded(statements, inputs, outputs), outputs)
    _warn_of_guards(name, statements)
    listing = write_listing(name, recorder.region.title, statements, inputs, outputs)
    return _parts(name, recorder, GeneratedBody(listing), listing, inputs)


def _used(statements: Sequence[OpStatement], outputs: Sequence[Variable]) -> list[Variable]:
    """What the outputs need from outside. A tensor that only a guard reads stays as it was."""
    return outside(needed([x for x in statements if not isinstance(x, Guard)], outputs), outputs)


def _guarded(
    statements: Sequence[OpStatement], inputs: Sequence[Variable], outputs: Sequence[Variable]
) -> list[OpStatement]:
    """With only the guards that another input, or training, could make fail."""
    state = (x for x in _used(statements, outputs) if x.captured and x.captured.origin)
    return without_idle_guards(statements, {*inputs, *state})


def _warn_of_guards(name: str, statements: Sequence[OpStatement]) -> None:
    if sites := dict.fromkeys(place(x.step.site) for x in statements if isinstance(x, Guard)):
        warn(
            f"Python read a tensor's value at {listed(sites, most=3)}. Whatever it decided or "
            f"computed from that is fixed in {name}, which refuses an input that would change it."
        )


def _parts(
    name: str,
    recorder: RegionRecorder,
    body: nn.Module,
    listing: FunctionListing,
    inputs: Sequence[Variable],
) -> FunctionParts:
    region, attributes = recorder.region, dict[str, Any]()
    if region.call is not None:
        attributes |= {"module": region.call.path, "kind": region.call.kind}
    if region.steps:
        attributes |= {"first_step": min(region.steps), "last_step": max(region.steps)}
    calls = [region.call] if region.call else [x.step.call for x in recorder.statements]
    body.training = attributes["training"] = any(call.training for call in calls if call)
    settings = recorder.entry.settings if recorder.entry else {}
    attributes |= {key: x for key, x in settings.items() if key not in attributes}
    examples = tuple(copied(x.captured.tensor) for x in inputs if x.captured)
    outputs = tuple(output.value for output in recorder.outputs)
    return FunctionParts(name, body, listing, examples, outputs, attributes)


def _difference(parts: FunctionParts, recorder: RegionRecorder) -> str:
    """How the function's outputs for its examples differ from the run's, if they do."""
    entry, statements = recorder.entry, recorder.statements
    grad = entry.modes.grad if entry else any(x.modes.grad for x in statements)
    plain = tuple((kind, False, dtype) for kind, _, dtype in Modes.now().autocast)
    # The steps around a region may have drawn numbers between its own.
    is_random = entry is None and any(x.drawn for x in statements)
    try:
        snapshot = CallSnapshot.take(
            parts.body, parts.examples, {}, rng=entry.rng if entry else None
        )
        with isolated_run() as run:
            output = run.call(snapshot, modes=Modes(grad, False, plain), traced=False)
            results = [x.detach().clone() for x in main_tensors(output)]
    except GuardError as error:
        return "" if is_random else f"Python would read another value at {error}"
    except Exception as error:
        return f"they raise {type(error).__name__}: {shortened(message_of(error), 200)}"
    if [x.shape for x in results if not x.is_nested] != [
        x.shape for x in parts.outputs if x.shape is not None
    ]:
        return "the shapes differ"
    if is_random or any(x.step.op in UNINITIALISED for x in statements[-1:]):
        return ""
    pairs = zip(parts.listing.outputs, parts.outputs, results, strict=True)
    differences = (statistics_difference(name, x, statistics(y)) for name, x, y in pairs)
    return next(filter(None, differences), "")
