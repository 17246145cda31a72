"""The current scope's hooks, and what a glob would match."""

from typing import TypedDict

from tensorscope.api.scope import setup_of
from tensorscope.api.trace import run_of
from tensorscope.errors import UsageError
from tensorscope.hooks.patterns import near_names
from tensorscope.hooks.targets import PatternTarget
from tensorscope.jupyter import picks
from tensorscope.jupyter.commands import current_scope
from tensorscope.jupyter.current import current
from tensorscope.jupyter.options import unquoted
from tensorscope.jupyter.viewer import Viewer, scope_with, serial
from tensorscope.views.reports.scope import hook_summary

_MAX_NAMES = 50


class HookState(TypedDict):
    """One hook of the current scope."""

    id: int
    pattern: str
    summary: str


class HookMatches(TypedDict):
    """The first of the `total` names that a pattern fits. `remark` says why there are none."""

    total: int
    names: list[str]
    remark: str
    usable: bool


def state(viewer: Viewer) -> list[HookState]:
    """The current scope's hooks."""
    hooks = setup_of(current.scope).hooks if current.scope else []
    return [
        {"id": serial(x), "pattern": str(x.target.selector), "summary": hook_summary(x)}
        for x in hooks
    ]


def graph_state(viewer: Viewer) -> list[str] | None:
    """The patterns that are hooked in the graph's model. None if that cannot be hooked."""
    setup = viewer.graph_setup
    return None if setup is None else [str(x.target.selector) for x in setup.hooks]


def match(viewer: Viewer, pattern: str) -> HookMatches:
    """What a pattern would match. Ops and taps are known only from the model's own runs."""
    setup, pattern = setup_of(current_scope()), unquoted(pattern.strip())
    is_new = picks.is_reassigned(setup)
    seen = set() if is_new else setup.seen
    try:
        target = PatternTarget(pattern, None, picks.root_now(setup), seen)
    except UsageError as error:
        return {"total": 0, "names": [], "remark": str(error), "usable": False}
    run = viewer.trace and run_of(viewer.trace)
    steps = run.record.steps if run and not is_new and picks.is_same_model(run.setup, setup) else []
    ops = viewer.cached("ops", len(steps), lambda: [*{f"{x.module}:{x.op}": 0 for x in steps}])
    for name in sorted(seen):
        target.name_for("tap" if ":" in name else "module", name)
    if (first := target.selector.patterns[0]).reaches_ops:
        for name in ops:
            target.name_for("op", name)
    names = [name or "the model" for name in target.names]
    remark = "" if names else f"Nothing that has run so far matches.{near_names(first, ops)}"
    return {"total": len(names), "names": names[:_MAX_NAMES], "remark": remark, "usable": True}


def add(viewer: Viewer, pattern: str, on: str = "output", of_graph: bool = False) -> None:
    """Keep the tensors that match, unless a hook does so already.

    The hook goes to the current model, or with `of_graph` to the one that the graph is of.
    """
    if of_graph and viewer.graph_setup is None:
        raise UsageError("This graph's model is no longer in the kernel.")
    setup = viewer.graph_setup if of_graph else None
    scope, pattern = scope_with(setup) if setup else current_scope(), unquoted(pattern.strip())
    keepers = (x for x in setup_of(scope).hooks if x.callback is None and x.expectation is None)
    if (pattern, on) not in [(str(x.target.selector), x.on) for x in keepers]:
        try:
            scope.hook(pattern, on=on)
        except UsageError:  # the layer may be new since the model was loaded
            if setup is not None:
                raise
            picks.up_to_date(scope).hook(pattern, on=on)


def remove(viewer: Viewer, id: int) -> None:
    """Remove the hook that has this `id` in the state."""
    hooks = setup_of(current_scope()).hooks
    hooks[:] = [hook for hook in hooks if serial(hook) != id]


STATE = {"hooks": state, "graphHooks": graph_state}
REQUESTS = (match, add, remove)
