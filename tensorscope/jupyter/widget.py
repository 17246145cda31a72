"""Shows the sidebar's views inline, for one trace, debugger or graph."""

import weakref
from collections import deque
from typing import Any

import anywidget
from IPython.core.getipython import get_ipython

from tensorscope.jupyter.history import history
from tensorscope.jupyter.kernel_events import attach
from tensorscope.jupyter.scheduler import scheduler
from tensorscope.jupyter.service import Service
from tensorscope.jupyter.viewer import Viewer
from tensorscope.views.assets import asset

_WIDGET = "application/vnd.jupyter.widget-view+json"
_LIVE = "application/vnd.tensorscope.live+json"  # the extension falls back to the static HTML
_MAX_WIDGETS = 50  # each is told of every change

_widgets: deque[tuple[weakref.ref[object], Any, Service]] = deque()


class _Widget(anywidget.AnyWidget):  # type: ignore[misc]
    _esm, _css = asset("widget.js"), asset("widget.css")


def mime_bundle(shown: object) -> dict[str, Any]:
    """The MIME bundle of an object's widget, to which IPython adds its HTML and text."""
    shell = get_ipython()
    if shell is None or not hasattr(shell, "kernel") or shown is history.shown_without_widget:
        return {}
    attach(shell)
    widget = next((x for held, x, _ in _widgets if held() is shown), None) or _make(shown)
    return {
        _WIDGET: {"version_major": 2, "version_minor": 0, "model_id": widget.model_id},
        _LIVE: {},
    }


def _make(shown: object) -> Any:
    widget = _Widget()
    service = Service(Viewer(shown), widget.send)
    scheduler.adopt(widget.model_id)
    widget.on_msg(lambda _, request, buffers: service.handle(request))
    _widgets.append((weakref.ref(shown), widget, service))
    if len(_widgets) > _MAX_WIDGETS:
        _, oldest, its_service = _widgets.popleft()
        its_service.close()
        oldest.close()
    return widget
