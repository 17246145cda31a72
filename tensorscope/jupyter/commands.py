"""The commands that load, hook, run and explain a model."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from tensorscope.api import scope as scopes
from tensorscope.api.scope import Scope, setup_of
from tensorscope.api.trace import Trace
from tensorscope.errors import UsageError
from tensorscope.hooks.runner import Hook
from tensorscope.jupyter.cell import Cell
from tensorscope.jupyter.current import KINDS, current
from tensorscope.jupyter.history import history
from tensorscope.jupyter.options import CommandLine, unquoted
from tensorscope.jupyter.registry import COMMANDS, command, find_command
from tensorscope.loading.files import MODEL_SUFFIXES
from tensorscope.loading.hub import is_hub_source
from tensorscope.record.notation import counted, listed, suggestion
from tensorscope.session.postmortem import rerun_crashed_call
from tensorscope.session.workspace import workspace
from tensorscope.views.reports.parts import PlainText

_PROBE_OPTIONS = ("batch_axis", "causal_axis", "gradients")
CELL_OPTIONS = {
    "watch": "",
    "model": "MODEL",
    "directory": "FOLDER",
    "no-stop": "",
    "keep-batch": "",
}
_CELL_HELP = """\
%%tensorscope [NAME]
    Trace whatever the cell runs, and store the trace as NAME.
%%tensorscope --watch [NAME] [--model MODEL] [--directory FOLDER] [--no-stop] [--keep-batch]
    Watch the cell's training loop as it runs, and store the watch as NAME."""


@command("load MODEL [--device DEVICE] [--dtype DTYPE] [--no-stats] [--trust]")
def load(line: CommandLine, cell: Cell) -> Scope:
    """Load a variable, an expression, a file or hf:NAME."""
    if not line.words:
        raise UsageError("Say what to load: a variable, a file or hf:NAME.")
    return scopes.load(
        model_named(" ".join(line.words), cell),
        device=_setting(line.option("device"), cell),
        dtype=_setting(line.option("dtype"), cell),
        stats="no-stats" not in line.options,
        trust="trust" in line.options,
    )


@command("hook PATTERN... [--exclude PATTERN] [--on input|output|grad] [--every] [--callback F]")
def hook(line: CommandLine, cell: Cell) -> object:
    """Keep the tensors that match, or call F(name, tensor, layer_index) with them."""
    scope, callback = current_scope(), line.option("callback")
    handle = scope.hook(
        cell.texts(line.words),
        cell.evaluate(unquoted(callback)) if callback else None,
        exclude=cell.texts(line.options.get("exclude", [])),
        on=cell.text(line.option("on") or "output"),
        every="every" in line.options,
    )
    # Running a cell again replaces its hook, or a callback would change its tensor twice.
    *older, newest = setup_of(scope).hooks
    setup_of(scope).hooks[:-1] = [x for x in older if _as_typed(x) != _as_typed(newest)]
    return handle


@command("unhook [HOOKED...]")
def unhook(line: CommandLine, cell: Cell) -> PlainText:
    """Remove the hooks that have these patterns, or all of them."""
    hooks, wanted = setup_of(current_scope()).hooks, set(cell.texts(line.words))
    present = {pattern for hook in hooks for pattern in patterns_of(hook)}
    if unknown := wanted - present:
        others = f" Hooked: {listed(map(repr, sorted(present)))}." if present else ""
        raise UsageError(f"No hook has the pattern {min(unknown)!r}.{others}")
    before = len(hooks)
    hooks[:] = [hook for hook in hooks if wanted and wanted.isdisjoint(patterns_of(hook))]
    return PlainText(f"Removed {counted(before - len(hooks), 'hook')}.")


@command("run ARGUMENTS")
def run(line: CommandLine, cell: Cell) -> Trace:
    """Trace one call, with arguments as in Python: x, mask=m."""
    return cell.call(current_scope().run, line.words[0])


@command("probe ARGUMENTS")
def probe(line: CommandLine, cell: Cell) -> Trace:
    """Find silent bugs by experiment. After the inputs: batch_axis=, causal_axis=, gradients=."""
    return cell.call(probe_call(current_scope()), line.words[0])


@command("checks")
def checks(line: CommandLine, cell: Cell) -> object:
    """Show the findings of the latest trace."""
    if current.trace is None:
        raise UsageError("There is no trace yet. Make one with %tensorscope run or %%tensorscope.")
    return current.trace.findings


@command("graph")
def graph(line: CommandLine, cell: Cell) -> object:
    """Explore the graph of the latest trace, or of an ONNX file that has not run."""
    if (source := current.untraced_onnx or current.trace) is None:
        raise UsageError("There is no graph yet. Run a model, or load an ONNX file.")
    return source.graph


@command("why")
def why(line: CommandLine, cell: Cell) -> Trace:
    """Explain the last crash. If it was not traced, its module call is run again."""
    latest = current.trace
    if latest is not None and latest.error is not None and not history.crashed_since(latest):
        return latest
    if history.crash is None:
        raise UsageError("No cell has crashed yet.")
    return workspace.announce(Trace(rerun_crashed_call(history.crash)))


@command("current KIND")
def current_(line: CommandLine, cell: Cell) -> object:
    """Give the current scope, trace, debugger, comparison, bisection, watch or profile."""
    if (kind := " ".join(line.words)) not in KINDS:
        raise UsageError(f"Say which: {listed(KINDS, 'or', most=len(KINDS))}.")
    if (found := getattr(current, kind)) is None:
        raise UsageError(f"There is no {kind} yet.")
    return found


@command("help [COMMAND]")
def help_(line: CommandLine, cell: Cell) -> PlainText:
    """Show this list, or one command."""
    if line.words:
        return PlainText("\n".join(find_command(word).help() for word in line.words))
    return PlainText("\n".join([*(each.help() for each in COMMANDS.values()), _CELL_HELP]))


def current_scope() -> Scope:
    """The current scope. Raises `UsageError` if there is none."""
    if current.scope is None:
        raise UsageError("No model is loaded. Start with: %tensorscope load MODEL")
    return current.scope


def probe_call(scope: Scope, **options: Any) -> Callable[..., Trace]:
    """`scope.probe`, taking the model's keyword arguments as `run` does, beside its own options."""

    def probe(*args: Any, **kwargs: Any) -> Trace:
        typed = {x: kwargs.pop(x) for x in _PROBE_OPTIONS if x in kwargs}
        return scope.probe(*args, kwargs=kwargs, **options | typed)

    return probe


def patterns_of(hook: Hook) -> list[str]:
    """A hook's patterns, as they were typed."""
    return [pattern.text for pattern in hook.target.selector.patterns]


def _as_typed(hook: Hook) -> object:
    """The callback counts by its name, since its own cell may have been run again too."""
    excluded = [pattern.text for pattern in hook.target.selector.excluded]
    callback = getattr(hook.callback, "__name__", hook.callback)
    return patterns_of(hook), excluded, hook.on, hook.every, callback


def model_named(word: str, cell: Cell) -> Any:
    """A variable, else a file or hf:NAME, else an expression such as `model.encoder`."""
    if word in cell.variables:
        return cell.variables[word]
    if re.match(r"lambda[\s:]", word):
        return cell.evaluate(word)
    text = cell.text(word)
    is_file = (
        os.path.exists(os.path.expanduser(text)) or Path(text).suffix.lower() in MODEL_SUFFIXES
    )
    if is_file or is_hub_source(text) or word != unquoted(word):
        return text
    if word.isidentifier():
        advice = suggestion(word, cell.variables) or f" For Hugging Face, write hf:{word}."
        raise UsageError(f"There is no variable or file called {word!r}.{advice}")
    is_code = word.endswith(")") or re.split(r"[.\[]", word)[0] in cell.variables
    return cell.evaluate(word) if is_code else text


def _setting(word: str | None, cell: Cell) -> Any:
    """`--device device` means the notebook's variable, as it does in Python."""
    if word is None:
        return None
    value = cell.variables.get(word)
    return value if isinstance(value, str | int | torch.device | torch.dtype) else cell.text(word)
