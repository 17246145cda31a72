"""The current scope's hooks, and what a glob would match."""

from tensorscope.errors import UsageError
from tensorscope.hooks.patterns import near_names
from tensorscope.jupyter.commands import current_scope
from tensorscope.jupyter.options import unquoted
from tensorscope.jupyter.panels.wire import Json
from tensorscope.jupyter.subject import Subject, serial
from tensorscope.session.workspace import workspace
from tensorscope.views.scope_html import hook_summary

_MAX_NAMES = 50


def state() -> list[Json]:
    hooks = workspace.scope._setup.hooks if workspace.scope else []
    return [
        {"id": serial(x), "pattern": str(x.target.selector), "summary": hook_summary(x)}
        for x in hooks
    ]


def match(subject: Subject, pattern: str) -> Json:
    """Modules are known at once. Ops and taps are known from the latest trace."""
    setup, pattern = current_scope()._setup, unquoted(pattern.strip())
    try:
        target = setup.target(pattern, None)
    except UsageError as error:
        return {"total": 0, "names": [], "remark": str(error), "usable": False}
    steps = subject.trace._record.steps if subject.trace else []
    ops = subject.remembered("ops", None, lambda: [*{f"{x.module}:{x.op}": 0 for x in steps}])
    for name in sorted(setup.seen):
        target.name_for("tap" if ":" in name else "module", name)
    if (first := target.selector.patterns[0]).reaches_ops:
        for name in ops:
            target.name_for("op", name)
    names = [name or "the model" for name in target.names]
    remark = "" if names else f"Nothing that has run so far matches.{near_names(first, ops)}"
    return {"total": len(names), "names": names[:_MAX_NAMES], "remark": remark, "usable": True}


def add(subject: Subject, pattern: str, on: str = "output") -> None:
    scope, pattern = current_scope(), unquoted(pattern.strip())
    keepers = (x for x in scope._setup.hooks if x.callback is None and x.expectation is None)
    if (pattern, on) not in [(str(x.target.selector), x.on) for x in keepers]:
        scope.hook(pattern, on=on)


def remove(subject: Subject, id: int) -> None:
    hooks = current_scope()._setup.hooks
    hooks[:] = [hook for hook in hooks if serial(hook) != id]


REQUESTS = (match, add, remove)
