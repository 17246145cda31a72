"""Shows the sidebar's views inline, for one trace, debugger or graph."""

import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any

import anywidget
from IPython.core.getipython import get_ipython

from tensorscope.api.debugger import Debugger, session_of
from tensorscope.api.live import Bundle
from tensorscope.jupyter.history import history
from tensorscope.jupyter.kernel_events import attach
from tensorscope.jupyter.scheduler import scheduler
from tensorscope.jupyter.service import Service, after_cell
from tensorscope.jupyter.viewer import Viewer, serial
from tensorscope.views.assets import asset
from tensorscope.views.reports.debugger import position_of

_WIDGET = "application/vnd.jupyter.widget-view+json"
_LIVE = "application/vnd.tensorscope.live+json"  # the extension falls back to the static HTML
_MAX_WIDGETS = 50  # each is told of every change


@dataclass(eq=False)
class _Output:
    """One widget. That of a debugger stays live until a later cell moves the debugger."""

    widget: Any
    service: Service
    shown: weakref.ref[object]
    text: str  # of a debugger, as its cell left it
    position: object  # when it was displayed, or the running cell began

    def freeze_if_moved(self) -> None:
        if self.service.frozen is None and self.position not in (None, _position(self.shown())):
            self.service.frozen = self.text


_outputs: deque[_Output] = deque()


class _Widget(anywidget.AnyWidget):  # type: ignore[misc]
    _esm, _css = asset("widget.js"), asset("widget.css")

    def bundle(self) -> Bundle:
        """Colab draws a widget only by the metadata that anywidget adds there."""
        data, metadata = self._repr_mimebundle_()
        return data, metadata


def mime_bundle(shown: object) -> Bundle:
    """The MIME bundle of an object's widget, to which IPython adds its HTML and text."""
    shell = get_ipython()
    if shell is None or not hasattr(shell, "kernel") or shown is history.shown_without_widget:
        return {}, {}
    attach(shell)
    for event, listener in (("pre_run_cell", _before_cell), ("post_run_cell", _after_cell)):
        shell.events.register(event, listener)
    own = [x for x in _outputs if x.shown() is shown]
    for output in own:
        output.freeze_if_moved()
    live = (x for x in own if x.service.frozen is None and x.service.viewer.shown is shown)
    widget = (next(live, None) or _make(shown)).widget
    data, metadata = widget.bundle()
    return {_WIDGET: data[_WIDGET], _LIVE: {}}, metadata


def _make(shown: object) -> _Output:
    widget = _Widget()
    service = Service(Viewer(shown), widget.send)
    scheduler.adopt(widget.model_id)
    widget.on_msg(lambda _, request, buffers: service.handle(request))
    text = repr(shown) if isinstance(shown, Debugger) else ""
    _outputs.append(_Output(widget, service, weakref.ref(shown), text, _position(shown)))
    if len(_outputs) > _MAX_WIDGETS:
        oldest = _outputs.popleft()
        oldest.service.close()
        oldest.widget.close()
    return _outputs[-1]


def _position(shown: object) -> object:
    if not isinstance(shown, Debugger):
        return None
    session = session_of(shown)
    return serial(session.run), position_of(session)


def _before_cell(info: object) -> None:
    for output in _outputs:  # a move by the buttons leaves it live
        output.position = output.position and (_position(output.shown()) or output.position)


def _after_cell(result: object) -> None:
    for output in _outputs:
        output.freeze_if_moved()
    after_cell(result)  # which has run already, before they were frozen
