"""Says what a result is of, and why it is out of date if it is."""

import weakref

from tensorscope.api.scope import Scope, setup_of
from tensorscope.api.trace import Trace, run_of
from tensorscope.jupyter import picks
from tensorscope.jupyter.current import current
from tensorscope.jupyter.viewer import serial
from tensorscope.loading.origins import file_stamp
from tensorscope.session.comparing import title_of
from tensorscope.session.run import Run
from tensorscope.session.setup import Setup
from tensorscope.session.workspace import workspace
from tensorscope.torch_compat.internals import versions
from tensorscope.tracing.module_names import root_module

typed_inputs = weakref.WeakKeyDictionary[Run, str]()  # of the runs that the sidebar started
refused = weakref.WeakSet[object]()  # results that a later request failed to replace
candidates = weakref.WeakKeyDictionary[object, str]()  # what was picked, by comparison or plan
_first_seen = weakref.WeakKeyDictionary[object, object]()


def note_current() -> None:
    """Note how the latest scope and results stand, before a later cell can change that."""
    if current.scope is not None:
        picks.source_of(setup_of(current.scope))
    if (trace := current.trace) is not None and run_of(trace) not in _first_seen:
        if (setup := run_of(trace).setup) is not None:
            picks.source_of(setup)
        why_run_is_stale(trace)
    for result in (current.comparison, current.bisection):
        if result is not None and result not in _first_seen:
            why_comparison_is_stale(result)


def subject_of(run: Run) -> str:
    """The model, its dtype and device, and the inputs if they were typed in the sidebar."""
    setup, subject = run.setup, run.name
    if setup is not None and run.name == setup.loaded.name:
        subject, source = title_of(setup.loaded), picks.source_of(setup)
        subject = f"{source}: {subject}" if source and run.name not in source else subject
    return f"{subject} on `{inputs}`" if (inputs := typed_inputs.get(run)) else subject


def why_run_is_stale(trace: Trace) -> str:
    """Empty if it is not."""
    run = run_of(trace)
    if run.replayer is None:
        return ""
    scope = workspace.latest(Scope, Trace)
    if isinstance(scope, Scope) and not _is_same(run.setup, setup_of(scope)):
        return f"The model is now {title_of(setup_of(scope).loaded)}."
    if run in refused:
        return "The latest run did not start."
    if (setup := run.setup) is None or setup.origin is None:
        return ""
    if picks.is_reassigned(setup):
        return f"`{picks.source_of(setup)}` holds another model now."
    if picks.is_rewritten(setup):
        return "The model's file has been written since."
    if run.finished and _has_changed(run, _model_stamp(picks.original_of(setup))):
        return "The model's layers, weights or mode have changed since."
    return ""


def why_comparison_is_stale(result: object) -> str:
    """The same for a comparison or a bisection."""
    if result in refused:
        return "The latest comparison did not finish."
    setup, trace = current.scope and setup_of(current.scope), current.trace
    stamp = (
        setup and (serial(setup.origin or setup), picks.is_reassigned(setup)),
        setup and (picks.is_rewritten(setup), _model_stamp(picks.original_of(setup))),
        trace and serial(trace),
        _source_stamp(candidates.get(result, "")),
    )
    return "A model or the run has changed since." if _has_changed(result, stamp) else ""


def _has_changed(result: object, stamp: object) -> bool:
    return _first_seen.setdefault(result, stamp) != stamp


def _is_same(ran: Setup | None, now: Setup) -> bool:
    if ran is None or ran.origin is None or now.origin is None:
        return False
    if ran.origin is now.origin:
        return True
    ours, theirs = ran.origin.source, now.origin.source
    is_same_source = ours is not None and (ours is theirs or ours == theirs)
    return is_same_source and picks.placement_of(ran) == picks.placement_of(now)


def _source_stamp(source: str) -> object:
    model = dict(picks.variables()).get(source)
    return (serial(model), _model_stamp(model)) if picks.is_model(model) else file_stamp(source)


def _model_stamp(model: object) -> int | None:
    """It reads no weight. Buffers are left out, since any call in train mode writes to them."""
    if not callable(model) or (root := root_module(model)) is None:
        return None
    parameters = list(root.parameters())
    layers = [(id(x), getattr(x, "training", None)) for x in root.modules()]
    weights = [(id(x), x.dtype, x.device) for x in parameters]
    return hash((*layers, *weights, *versions(parameters)))
