"""The latest watch, for a sidebar that has missed the pushes of `live_watch.py`."""

from typing import TypedDict

from tensorscope.api.watch import watch_session_of
from tensorscope.jupyter import staleness
from tensorscope.jupyter.current import current
from tensorscope.jupyter.live_watch import live_watches
from tensorscope.jupyter.viewer import Viewer
from tensorscope.jupyter.watch_frames import WatchFrame


class WatchState(TypedDict):
    """The latest watch. `isCurrent` is whether `%tensorscope current watch` gives it, and
    `hasTrace` whether the other sections show its bad iteration."""

    number: int
    stale: str
    isCurrent: bool
    hasTrace: bool


def state(viewer: Viewer) -> WatchState | None:
    """The latest watch, and whether its model is still the current one."""
    if (frame := live_watches.latest()) is None:
        return None
    watch = current.watch
    if watch is None or live_watches.numbers.get(watch_session_of(watch)) != frame["number"]:
        return {"number": frame["number"], "stale": "", "isCurrent": False, "hasTrace": False}
    return {
        "number": frame["number"],
        "stale": staleness.why_watch_is_stale(watch_session_of(watch)),
        "isCurrent": True,
        "hasTrace": watch.trace is not None and watch.trace is current.trace,
    }


def latest(viewer: Viewer) -> WatchFrame | None:
    """What was last pushed of the latest watch."""
    return live_watches.latest()


STATE = {"watch": state}
REQUESTS = (latest,)
