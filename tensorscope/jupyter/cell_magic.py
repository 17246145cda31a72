"""`%%tensorscope`, which traces a cell or watches the training loop in it."""

import keyword
from contextlib import AbstractContextManager, suppress
from types import CodeType

from IPython.display import display
from torch import nn

from tensorscope.api import scope as scopes
from tensorscope.api.scope import Scope, setup_of
from tensorscope.api.trace import Trace
from tensorscope.api.watch import Watch, watch_session_of
from tensorscope.errors import TensorscopeError, UsageError
from tensorscope.jupyter.cell import Cell
from tensorscope.jupyter.commands import CELL_OPTIONS, model_named
from tensorscope.jupyter.current import current
from tensorscope.jupyter.options import CommandLine, parse, split_words
from tensorscope.jupyter.registry import COMMANDS
from tensorscope.loading.sources import Loaded
from tensorscope.record.notation import listed
from tensorscope.session.recording import Recording
from tensorscope.session.setup import Setup
from tensorscope.session.workspace import workspace
from tensorscope.views.reports.tree import Report
from tensorscope.views.reports.watch import summary_of, watch_heading


def read_line(text: str) -> CommandLine:
    """The options, and at most one word, which is a name. Raises `UsageError` for anything else."""
    first = next(iter(split_words(text)), "")
    if first in COMMANDS:
        raise UsageError(
            f"Commands take one %, as in: %tensorscope {text.partition('#')[0].strip()}"
        )
    line = parse(text, CELL_OPTIONS)
    kind, name = "watch" if "watch" in line.options else "trace", " ".join(line.words)
    if first == "watch" and kind == "trace":
        raise UsageError("To watch a training loop, write %%tensorscope --watch.")
    if line.options and kind == "trace":
        raise UsageError(f"Add --watch to use {listed(f'--{x}' for x in line.options)}.")
    if name and (not name.isidentifier() or keyword.iskeyword(name)):
        raise UsageError(f"%%tensorscope takes only a name for the {kind}, not {name!r}.")
    return line


def trace_cell(line: CommandLine, body: str, cell: Cell) -> Trace:
    """The trace is shown, and has its name, even if the cell fails."""
    code = cell.compile_body(body)
    recording = Recording(_current_setup(), has_body=True, expects_model=False)
    recording.run.name = "Cell"
    trace = workspace.announce(Trace(recording.run))
    cell.variables.update(dict.fromkeys(line.words, trace))
    try:
        value = _run(recording, code, cell)
    except (Exception, KeyboardInterrupt):
        display(trace)
        raise
    _show(value, body)
    return trace


def new_watch(line: CommandLine, cell: Cell) -> Watch:
    """Of `--model`. Without that, of whatever the cell trains, with the current scope's hooks."""
    model, directory = line.option("model"), line.option("directory")
    if line.words and isinstance(cell.variables.get(line.words[0]), Scope | nn.Module):
        name = line.words[0]
        raise UsageError(f"The watch would replace {name}. To watch it, write --model {name}.")
    if model is None:
        setup = _current_setup()
    else:
        source = model_named(model, cell)
        setup = setup_of(workspace.announce(_scope_of(source)))
    folder = None if directory is None else cell.text(directory)
    watch = Watch(setup, folder, "no-stop" not in line.options, "keep-batch" in line.options)
    session = watch_session_of(watch)
    session.expects_model = model is not None
    session.prepare_directory()
    return watch


def watch_cell(watch: Watch, line: CommandLine, body: str, cell: Cell) -> None:
    """The verdict is repeated below whatever the loop has printed, however that ends."""
    code, session = cell.compile_body(body), watch_session_of(watch)
    cell.variables.update(dict.fromkeys(line.words, watch))
    try:
        _show(_run(watch, code, cell), body)
    finally:
        if session.has_started:
            verdict = Report(watch_heading(summary_of(session))).html()
            display({"text/plain": repr(watch), "text/html": verdict}, raw=True)


def _scope_of(source: object) -> Scope:
    """The current scope if it has this model, so that its hooks apply."""
    if isinstance(source, Scope):
        return source
    scope = current.scope
    if scope is not None and not setup_of(scope).loaded.onnx and scope.model is source:
        return scope
    return scopes.load(source)  # type: ignore[arg-type]


def _current_setup() -> Setup:
    """An ONNX file that cannot run is no obstacle to a cell that does not call it."""
    with suppress(TensorscopeError):
        if current.scope is not None and callable(current.scope.model):
            return setup_of(current.scope)
    return Setup(Loaded(lambda: None, ""))


def _run(
    under: AbstractContextManager[object], code: tuple[CodeType, CodeType], cell: Cell
) -> object:
    with under:
        exec(code[0], cell.variables)
        return eval(code[1], cell.variables)


def _show(value: object, body: str) -> None:
    if value is not None and not body.rstrip().endswith(";"):
        display(value)
