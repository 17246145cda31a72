"""Profiles one call: it warms the model up, and then makes a pass for each kind of measurement."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from tensorscope.checks.probing.first_use import IteratorRefused, protect_from_first_use
from tensorscope.errors import ReplayError
from tensorscope.profiling.backward import Loss, differentiated_outputs
from tensorscope.profiling.clocks import clock_for
from tensorscope.profiling.flops import count_flops
from tensorscope.profiling.memory import measure_memory
from tensorscope.profiling.passes import (
    IsolatedPass,
    ModuleClasses,
    OtherPathError,
    Subject,
    same_path,
)
from tensorscope.profiling.result import Measurements
from tensorscope.profiling.timing import Timing
from tensorscope.profiling.unseen_work import UnseenWork
from tensorscope.record.exceptions import message_of
from tensorscope.record.notation import counted, listed, shortened
from tensorscope.record.steps import Gap, Record
from tensorscope.replay.snapshot import CallSnapshot
from tensorscope.torch_compat.compiler_sandbox import NotCached, compile_aside, use_only_cached
from tensorscope.torch_compat.internals import (
    autograd_number,
    function_modes,
    next_autograd_number,
    set_function_modes,
)
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.torch_compat.patches import running
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.tracing.module_names import Names
from tensorscope.tracing.nodes import autograd_graph

_COMPILED = (
    "Compiled code ran as compiled only for the total times. The FLOPs, the memory and each "
    "part's share of the time are those of the same code run eagerly."
)


@dataclass(frozen=True)
class ProfileOptions:
    """The keywords of `scope.profile`."""

    backward: bool = False
    loss: Loss | None = None
    repeats: int | None = None


def profile_call(
    name: str,
    model: Callable[..., Any],
    names: Names,
    arguments: Arguments,
    options: ProfileOptions,
) -> Measurements:
    """The model's own error is raised. Either way, the model is left as it was."""
    try:
        with UndoStack() as undo:
            _leave_traces_and_watches(undo)
            arguments, iterators = protect_from_first_use(model, arguments, undo)
            snapshot = CallSnapshot.take(model, *arguments)
            if options.backward:
                snapshot.modes = replace(snapshot.modes, grad=True, inference=False)
            cold = Subject(snapshot, arguments, names, iterators, options.loss)
            with UndoStack() as warm_up:
                start = next_autograd_number()
                first, warm = _warmed_up(cold, warm_up)
                if _settles(warm, first, start if options.backward else None):
                    return _measured(name, warm, options, first)
            found = _measured(name, cold, options, first)
            found.record.note(
                "Each call changes what the next one does, so every pass started from the state "
                "that the model has now."
            )
            return found
    except ReplayError as error:
        if isinstance(error.__context__, IteratorRefused):
            raise ReplayError(f"A profile runs the model many times, but {error}.") from None
        raise


def _leave_traces_and_watches(undo: UndoStack) -> None:
    """One that is round this call would see every pass, and be timed with it."""
    undo.callback(set_function_modes, modes := function_modes())
    set_function_modes([x for x in modes if not type(x).__module__.startswith("tensorscope.")])
    for name in ("tracer", "loop"):
        undo.callback(setattr, running, name, getattr(running, name))
        setattr(running, name, None)


def _warmed_up(cold: Subject, undo: UndoStack) -> tuple[Record, Subject]:
    """The first call, and the same call of the model as that leaves it until `undo` closes."""
    run = IsolatedPass(cold, undo, is_quiet=False)
    record = run.traced(run.isolation)[1]
    cold.met = run.isolation.met
    snapshot = CallSnapshot.take(
        cold.snapshot.target, *cold.fresh_arguments(), rng=cold.snapshot.rng
    )
    snapshot.modes = cold.snapshot.modes
    return record, replace(cold, snapshot=snapshot, is_steady=True)


def _settles(warm: Subject, first: Record, start: int | None) -> bool:
    """Whether the second call is like the first or, as after it has filled a cache, the third.

    `start` is the number of the first call's first node, if a backward pass is not to reach those.
    """
    try:
        with UndoStack() as undo:
            run = IsolatedPass(warm, undo)
            output, second = run.traced(run.isolation)
            if start is not None:
                nodes = autograd_graph(differentiated_outputs(output, None))
                if any(start <= autograd_number(x) < run.first_node for x in nodes):
                    return False
            del output
            if same_path(first, second):
                return True
            run.renew()
            return same_path(second, run.traced(run.isolation)[1])
    except Exception:  # it can be called only once from a state
        return False


def _measured(name: str, subject: Subject, options: ProfileOptions, first: Record) -> Measurements:
    record, classes, has_graph = _outline(subject, options.backward)
    if options.backward and not has_graph:
        to_inputs = replace(subject, differentiable=True)
        if (outline := _outline(to_inputs, options.backward))[2]:
            subject, (record, classes, has_graph) = to_inputs, outline
            record.note("No weight requires gradients, so the backward pass is to the inputs.")
        else:
            text = "No output can be differentiated, so there was no backward pass."
            record.add_gap(Gap("no-gradients", text))
    if has_graph:
        subject.hooks.survey(subject.parameters)
    _restate(record, first)
    devices = _devices(record)
    if len(accelerators := [str(x) for x in devices if x.type != "cpu"]) > 1:
        record.note(f"The call uses {listed(accelerators)}. The peak is that of the first.")
    found = Measurements(name, record, (*accelerators, "cpu")[0], has_graph, *_sizes(subject))
    if found.device == "meta":
        record.add_gap(Gap("skipped", "Nothing was timed, since meta tensors compute nothing."))
    else:  # first, so that an error of the model's backward is raised as it is
        timing = Timing(subject, found, classes, clock_for(devices))
        with UndoStack() as undo:
            if any(x.kind == "eager" for x in record.gaps):
                _spare_the_compilers_caches(timing, undo)
            timing.measure(options.repeats)
    for measure, what in ((count_flops, "FLOPs were"), (measure_memory, "Memory was")):
        try:
            measure(subject, found)
        except OtherPathError as error:
            record.add_gap(Gap("skipped", f"{what} not counted, since {error}."))
        except Exception as error:
            reason = f"{type(error).__name__}: {shortened(message_of(error), 200)}"
            record.add_gap(Gap("crashed", f"{what} not counted ({reason})."))
    return found


def _spare_the_compilers_caches(timing: Timing, undo: UndoStack) -> None:
    """What the user has compiled is used. If that is not enough, all is compiled aside."""
    try:
        with UndoStack() as trial:
            use_only_cached(trial)
            timing.time_plain_call()
    except NotCached:
        compile_aside(undo)


def _outline(subject: Subject, backward: bool) -> tuple[Record, list[type], bool]:
    """The call's record, the class of each module in it, and whether it has a backward pass."""
    with UndoStack() as undo:
        run, modules = IsolatedPass(subject, undo), ModuleClasses()
        unseen = UnseenWork(subject.snapshot.modules)
        with UndoStack() as forward:
            unseen.watch_threads(forward)
            output, record = run.traced(run.isolation, modules, unseen)
        record.gaps += unseen.gaps()
        subject.met = run.isolation.met
        has_graph = backward and bool(differentiated_outputs(output, subject.loss))
    return record, modules.classes, has_graph


def _restate(record: Record, first: Record) -> None:
    """Word the tracer's gaps for a profile."""
    record.gaps = [Gap("eager", _COMPILED) if x.kind == "eager" else x for x in record.gaps]
    if not same_path(record, first):
        record.note(
            f"The first call ran {counted(len(first.steps), 'step')}, and later ones run "
            f"{len(record.steps):,}. This is the profile of a later one."
        )


def _sizes(subject: Subject) -> tuple[int, int]:
    """Of the parameters and the buffers as they are now: offloading makes them anew each call."""
    modules = [x for x in subject.met if isinstance(x, torch.nn.Module)]
    parameters = {x for module in modules for x in module.parameters(recurse=False)}
    buffers = {x for module in modules for x in module.buffers(recurse=False)}
    return _bytes({*parameters, *subject.snapshot.parameters}), _bytes(buffers)


def _bytes(tensors: Iterable[torch.Tensor]) -> int:
    """A lazy module that the call does not reach has none yet."""
    return sum(x.numel() * x.element_size() for x in tensors if not torch.nn.parameter.is_lazy(x))


def _devices(record: Record) -> list[torch.device]:
    """Those that the steps write to, the one with the most bytes first."""
    sizes: Counter[torch.device] = Counter()
    for step in record.steps:
        for value in step.outputs:
            sizes[value.device] += value.numel * value.dtype.itemsize
    return [device for device, _ in sizes.most_common()]
