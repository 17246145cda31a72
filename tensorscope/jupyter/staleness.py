"""Says what a result is of, and why it is out of date if it is.

A result's stamps are taken when it is first seen, and again after the user's code has run.
"""

import os
import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from tensorscope.api.compared import origins_compared
from tensorscope.api.debugger import session_of
from tensorscope.api.profile import Profile, profiled_of
from tensorscope.api.scope import Scope, setup_of
from tensorscope.api.trace import Trace, run_of
from tensorscope.api.watch import watch_session_of
from tensorscope.jupyter import picks
from tensorscope.jupyter.current import current
from tensorscope.jupyter.fingerprint import fingerprint
from tensorscope.jupyter.model_changes import Roots, model_changes
from tensorscope.jupyter.options import unquoted
from tensorscope.jupyter.viewer import serial
from tensorscope.loading.origins import file_stamp
from tensorscope.session.comparing import title_of
from tensorscope.session.run import Run
from tensorscope.session.setup import Setup
from tensorscope.session.watching import WatchSession
from tensorscope.session.workspace import workspace

CHECKING = "Checking whether the model has changed."  # in place of a reason, for a large one

_Stamps = Iterator[tuple[str, object]]  # each is what to say if it changes, and its value

_WORDS = re.compile(r"""'[^']*'|"[^"]*"|[\w./~-]+\s*(?:=(?!=))?""")
_NAMES = re.compile(r"(?<![.\w])[^\W\d]\w*")

typed_inputs = weakref.WeakKeyDictionary[object, str]()  # by the sidebar's run or debugger
refused = weakref.WeakSet[object]()  # results that a later request failed to replace
_first_stamps = weakref.WeakKeyDictionary[object, dict[str, object]]()
_changes = weakref.WeakKeyDictionary[object, str]()  # since the user's code last ran
_early_changes = weakref.WeakKeyDictionary[Run, str]()  # before the run was first seen
_scopes_before = weakref.WeakKeyDictionary[Run, int | None]()  # the serial of each one's load


def before_users_code() -> None:
    """Call it before a cell, and before a request that runs a model for real."""
    picks.forget_checksums()
    model_changes.before_users_code()


def after_users_code() -> None:
    """Note how the latest scope and results stand, before a later cell can change that."""
    _changes.clear()
    picks.forget_checksums()
    model_changes.after_users_code()
    if current.scope is not None:
        picks.source_of(setup_of(current.scope))
    if (trace := current.trace) is not None and run_of(trace) not in _first_stamps:
        if (setup := run_of(trace).setup) is not None:
            picks.source_of(setup)
        why_run_is_stale(trace)
    for result in (current.comparison, current.bisection):
        if result is not None and result not in _first_stamps:
            why_comparison_is_stale(result)
    if (profile := current.profile) is not None and profile not in _first_stamps:
        picks.source_of(profiled_of(profile).setup)
        why_profile_is_stale(profile)
    if (watch := current.watch) is not None and watch_session_of(watch) not in _first_stamps:
        picks.source_of(watch_session_of(watch).setup)
        why_watch_is_stale(watch_session_of(watch))


def subject_of(run: Run) -> str:
    """The model, its dtype and device, and the inputs if they were typed in the sidebar."""
    setup = run.setup
    subject = _title(setup) if setup is not None and run.name == setup.loaded.name else run.name
    return f"{subject} on `{inputs}`" if (inputs := _inputs_of(run)) else subject


def subject_of_profile(profile: Profile) -> str:
    """The same for a profile."""
    subject, inputs = _title(profiled_of(profile).setup), typed_inputs.get(profile)
    return f"{subject} on `{inputs}`" if inputs else subject


def why_scope_is_stale(setup: Setup) -> str:
    """Empty if its variable or file still has the model that was loaded."""
    if picks.is_reassigned(setup):
        return f"`{picks.source_of(setup)}` holds another model now."
    return "The model's file has been written since." if picks.is_rewritten(setup) else ""


def why_run_is_stale(trace: Trace) -> str:
    """Empty if it is not."""
    run = run_of(trace)
    setup = run.setup if run.setup is not None and run.setup.origin is not None else None
    scope = _scope_since(run)
    if run.finished and run not in _first_stamps and run.replayer is not None:
        _early_changes[run] = _change_since_the_call(run)
        model_changes.follow(run, _models_of_run)
    change = _change(run, lambda: _input_stamps(_inputs_of(run))) if run.finished else ""
    if scope is not None and not picks.is_same_model(setup, setup_of(scope)):
        now = setup_of(scope)
        source = picks.source_of(now)
        is_named = source in (None, now.loaded.name, setup and picks.source_of(setup))
        return f"The model is now {title_of(now.loaded)}{'' if is_named else f', from `{source}`'}."
    if run in refused:
        return "The latest run did not start."
    reason = (why_scope_is_stale(setup) if setup else "") or change
    return reason or _early_changes.get(run, "") or _model_change(run, "The model's")


def why_comparison_is_stale(result: object) -> str:
    """The same for a comparison or a bisection."""
    if result in refused:
        return "The latest comparison did not finish."
    origins = origins_compared(result)
    if file := next((x.source for x in origins if x.is_rewritten), None):
        return f"`{Path(str(file)).name}` has been written since."
    model_changes.follow(result, _models_compared)
    if change := _change(result, lambda: _comparison_stamps(result)):
        return change
    scope, trace = current.scope and setup_of(current.scope), current.trace
    stamps = {
        "Another model has been picked since.": scope and serial(scope.origin or scope),
        "There is a later run.": trace and serial(trace),
    }
    first = _first_stamps[result]
    later = next((why for why, x in stamps.items() if first.setdefault(why, x) != x), "")
    return later or _model_change(result, "A compared model's")


def why_profile_is_stale(profile: Profile) -> str:
    """The same for a profile."""
    setup, scope = profiled_of(profile).setup, current.scope
    model_changes.follow(profile, _models_of_profile)
    change = _change(profile, lambda: _input_stamps(typed_inputs.get(profile, "")))
    if scope is not None and not picks.is_same_model(setup, setup_of(scope)):
        return f"The model is now {_title(setup_of(scope))}."
    if profile in refused:
        return "The latest profile did not finish."
    return why_scope_is_stale(setup) or change or _model_change(profile, "The model's")


def why_watch_is_stale(session: WatchSession) -> str:
    """Weights that have changed since do not count: a watch is the record of their changing."""
    if session.status == "running":
        return ""
    setup, now = session.setup, setup_of(current.scope) if current.scope else None
    # A cell's watch has no scope, but only the variables that hold what it has trained.
    watched = (x for path, x in session.watcher.modules.named_modules() if path)
    change = _change(session, lambda: _variable_stamps(session, watched))
    if now is not None and not picks.is_same_model(setup, now):
        # The model of an ONNX file is made on demand, which can fail.
        model = None if now.loaded.onnx else now.loaded.model
        if not any(model is x for _, x in session.watcher.modules.named_modules()):
            source = picks.source_of(now)
            return f"The model is now {title_of(now.loaded)}{f' (`{source}`)' if source else ''}."
    return (why_scope_is_stale(setup) if session.is_of_model else "") or change


def _scope_since(run: Run) -> Scope | None:
    """The current scope, unless it was so before the run: `ts.trace` makes no model current."""
    scope = current.scope
    load = None if scope is None else serial(setup_of(scope).origin or scope)
    is_older = workspace.latest(Scope, Trace) is not scope
    return None if _scopes_before.setdefault(run, load if is_older else None) == load else scope


def _title(setup: Setup) -> str:
    title, source = title_of(setup.loaded), picks.source_of(setup)
    return f"{source}: {title}" if source and setup.loaded.name not in source else title


def _inputs_of(run: Run) -> str:
    """A debugger starts a new run whenever it goes back."""
    debugger = current.debugger
    if debugger is not None and debugger in typed_inputs and session_of(debugger).run is run:
        typed_inputs[run] = typed_inputs[debugger]
    return typed_inputs.get(run, "")


def _change(result: object, stamps: Callable[[], _Stamps]) -> str:
    """A stamp that is missing at either time tells nothing."""
    if result not in _changes:
        now = dict(stamps())
        first = _first_stamps.setdefault(result, now)
        _changes[result] = next((why for why, x in now.items() if first.get(why, x) != x), "")
    return _changes[result]


def _model_change(result: object, whose: str) -> str:
    part = model_changes.changed_part(result)
    return CHECKING if part is None else part and f"{whose} {part} have changed since."


def _models_of_run(run: Run) -> list[Roots]:
    calls = (x.snapshot.target for x in run.require_replayer().tape.segments if x.call is not None)
    original = run.setup and run.setup.origin and picks.original_of(run.setup)
    return [list({id(x): x for x in (original, *calls) if callable(x)}.values())]


def _models_of_profile(profile: Profile) -> list[Roots]:
    return [list(filter(callable, [picks.original_of(profiled_of(profile).setup)]))]


def _models_compared(result: object) -> list[Roots]:
    return [list(filter(callable, [x.source])) for x in origins_compared(result)]


def _change_since_the_call(run: Run) -> str:
    """The rest of its cell has run by now. A run of several calls may train between them."""
    replayer = run.require_replayer()
    if len(replayer.tape.segments) != 1:
        return ""
    snapshot = replayer.tape.segments[0].snapshot
    if how := snapshot.changed_weights(replayer.names):
        return f"The model has changed since: {how}."
    saved = snapshot.state.saved if snapshot.state else []
    members = ((now, then) for now, then in saved if type(now) is dict)
    if any(now.get("training") is not then.get("training") for now, then in members):
        return "The model's modes have changed since."
    return ""


def _input_stamps(inputs: str) -> _Stamps:
    variables = dict(picks.variables())
    for word in (x.strip() for x in _WORDS.findall(inputs) if not x.endswith("=")):
        if stamp := file_stamp(os.path.expanduser(unquoted(word))):
            yield f"`{unquoted(word)}` has been written since.", stamp
        elif word == unquoted(word):
            for name in filter(variables.__contains__, _NAMES.findall(word)):
                yield f"`{name}` has changed since.", fingerprint(variables[name])


def _comparison_stamps(result: object) -> _Stamps:
    yield from _variable_stamps(result, (x.source for x in origins_compared(result)))
    if current.trace is not None:
        yield from _input_stamps(_inputs_of(run_of(current.trace)))


def _variable_stamps(result: object, models: Iterable[object]) -> _Stamps:
    """Of the variables that held one of these, or a scope of one, when the result was new."""
    first = _first_stamps.get(result)
    ids = set(map(id, models)) if first is None else set()
    for name, value in picks.variables():
        if picks.is_model(value):
            why = f"`{name}` holds another model now."
            model = picks.original_of(setup_of(value)) if isinstance(value, Scope) else value
            if why in (first or ()) or (model is not None and id(model) in ids):
                yield why, picks.identity_of(value)
