"""The objects that the magics and the sidebar act on."""

from tensorscope.api.bisection import Bisection
from tensorscope.api.comparison import Comparison
from tensorscope.api.debugger import Debugger, debugger_setup
from tensorscope.api.profile import Profile
from tensorscope.api.scope import Scope, setup_of
from tensorscope.api.trace import Trace
from tensorscope.api.watch import Watch
from tensorscope.session.workspace import workspace

KINDS = ("scope", "trace", "debugger", "comparison", "bisection", "watch", "profile")


class CurrentObjects:
    """The workspace's latest object of each kind."""

    @property
    def scope(self) -> Scope | None:
        return workspace.latest(Scope)

    @property
    def trace(self) -> Trace | None:
        return workspace.latest(Trace)

    @property
    def debugger(self) -> Debugger | None:
        return workspace.latest(Debugger)

    @property
    def comparison(self) -> Comparison | None:
        return workspace.latest(Comparison)

    @property
    def bisection(self) -> Bisection | None:
        """Only until the next comparison, which may be of other models."""
        is_latest = workspace.latest(Comparison, Bisection) is workspace.latest(Bisection)
        return workspace.latest(Bisection) if is_latest else None

    @property
    def watch(self) -> Watch | None:
        return workspace.latest(Watch)

    @property
    def profile(self) -> Profile | None:
        return workspace.latest(Profile)

    @property
    def untraced_onnx(self) -> Scope | None:
        """An ONNX file that was loaded after the latest trace. It has a graph already."""
        scope, debugger = self.scope, self.debugger
        if scope is None or (setup := setup_of(scope)).loaded.onnx is None or setup.seen:
            return None
        if debugger is not None and debugger_setup(debugger) is setup:
            return None
        return scope if self.trace is None or workspace.latest(Scope, Trace) is scope else None


current = CurrentObjects()
