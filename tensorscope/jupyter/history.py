"""What happened last in the notebook, which is what a magic acts on."""

import sys
from typing import Any

from IPython.core import error as ipython_errors
from IPython.core.interactiveshell import ExecutionResult, InteractiveShell

from tensorscope.api.trace import Trace
from tensorscope.errors import LoadError, UsageError
from tensorscope.jupyter.current import current
from tensorscope.session.workspace import workspace

# A typo or an interrupt on the way to `%tensorscope why` should not replace the crash.
_NOT_CRASHES = (ipython_errors.UsageError, LoadError, UsageError, SyntaxError, KeyboardInterrupt)


class CellHistory:
    """Keeps the latest crash, and keeps the current objects alive."""

    def __init__(self) -> None:
        self.crash: BaseException | None = None
        self.shown_without_widget: object = None  # by the running cell
        self.settings: dict[str, dict[str, Any]] = {}  # hooks and options, by the model's label
        self.inputs: dict[str, str] = {}  # what the sidebar last ran, likewise
        self._trace_is_newer = False  # than the crash
        self._held: dict[type, object] = {}  # the workspace is weak, and a magic has no variable

    def attach(self, shell: InteractiveShell) -> None:
        """Start from what there is: people often load the extension only after a crash."""
        if self._on_current in workspace.listeners:
            return
        self._on_current(current.scope)
        self._on_current(current.trace)
        self._on_current(current.debugger)
        self._on_current(current.watch)
        self._on_error(getattr(sys, "last_value", None))
        workspace.listeners.append(self._on_current)
        shell.events.register("post_run_cell", self._after_cell)

    def crashed_since(self, latest: Trace) -> bool:
        """Whether a cell crashed after the latest trace began, and with another error."""
        return not self._trace_is_newer and self.crash is not latest.error

    def _on_current(self, latest: object) -> None:
        self._held[Trace if isinstance(latest, Trace) else type(latest)] = latest
        self._trace_is_newer |= isinstance(latest, Trace)

    def _after_cell(self, result: ExecutionResult | None) -> None:
        self.shown_without_widget = None
        self._on_error(result.error_in_exec if result else None)

    def _on_error(self, error: BaseException | None) -> None:
        if error is not None and not isinstance(error, _NOT_CRASHES):
            self.crash, self._trace_is_newer = error, False


history = CellHistory()
