"""The comm over which JupyterLab's sidebar reaches the workspace."""

from collections import deque
from typing import Any

import comm

from tensorscope.jupyter.service import Service
from tensorscope.jupyter.viewer import Subject

_MAX_PAGES = 8  # a page that is reloaded or closed cannot say goodbye

_pages: deque[tuple[Any, Service]] = deque()


def listen() -> None:
    comm.get_comm_manager().register_target("tensorscope", _opened)


def _opened(channel: Any, message: object) -> None:
    service = Service(Subject(), lambda data, buffers: channel.send(data, buffers=buffers))
    channel.on_msg(lambda request: service.handle(request["content"]["data"]))
    channel.on_close(lambda _: service.close())
    _pages.append((channel, service))
    if len(_pages) > _MAX_PAGES:
        oldest, its_service = _pages.popleft()
        its_service.close()
        oldest.close()
