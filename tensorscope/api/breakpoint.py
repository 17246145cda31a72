"""What `dbg.break_at` returns."""

from tensorscope.stepping.breakpoints import BreakpointState
from tensorscope.views.reports.debugger import breakpoint_text


class Breakpoint:
    """A place where a debugger pauses.

    >>> point = dbg.break_at("*.attn")
    >>> point.enabled = False
    """

    def __init__(self, state: BreakpointState, among: list[BreakpointState]) -> None:
        self._state = state
        self._among = among

    @property
    def number(self) -> int:
        """The breakpoint's number, counted from 1 for each debugger."""
        return self._state.number

    @property
    def enabled(self) -> bool:
        """Whether the debugger pauses here. Set it to False to skip the breakpoint."""
        return self._state.enabled

    @enabled.setter
    def enabled(self, enabled: bool) -> None:
        self._state.enabled = enabled

    def remove(self) -> None:
        """Take the breakpoint off its debugger. Doing so twice is harmless."""
        if self._state in self._among:
            self._among.remove(self._state)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Breakpoint) and other._state is self._state

    def __hash__(self) -> int:
        return hash(self._state)

    def __repr__(self) -> str:
        return breakpoint_text(self._state)
