"""The comm over which JupyterLab's sidebar reaches the workspace."""

from collections import deque
from typing import Any

import comm

from tensorscope.jupyter.scheduler import scheduler
from tensorscope.jupyter.service import Service
from tensorscope.jupyter.viewer import Viewer

_MAX_PAGES = 8  # a page that is reloaded or closed does not close its comm

_pages: deque[tuple[Any, Service]] = deque()


def listen() -> None:
    """Accept the comms that sidebars open."""
    comm.get_comm_manager().register_target("tensorscope", _on_open)


def _on_open(channel: Any, message: object) -> None:
    service = Service(Viewer(), lambda data, buffers: channel.send(data, buffers=buffers))
    scheduler.adopt(channel.comm_id)
    channel.on_msg(lambda request: service.handle(request["content"]["data"]))
    channel.on_close(lambda _: service.close())
    _pages.append((channel, service))
    if len(_pages) > _MAX_PAGES:
        oldest, its_service = _pages.popleft()
        its_service.close()
        oldest.close()
