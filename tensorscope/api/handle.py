"""What `scope.hook` returns."""

from typing import Self

from tensorscope.hooks.runner import Hook
from tensorscope.views.markup import page
from tensorscope.views.scope_html import hook_line, hook_summary


class Handle:
    """A hook on a scope. As a context manager, it is removed at the end of the block.

    >>> with scope.hook("*.attn") as handle:
    ...     trace = scope.run(ids)
    """

    def __init__(self, hook: Hook, among: list[Hook]) -> None:
        self._hook = hook
        self._among = among

    @property
    def names(self) -> list[str]:
        """What it matches: modules at once, ops and taps when a run has met them."""
        return list(self._hook.target.names)

    def remove(self) -> None:
        """Take it off its scope."""
        if self._hook in self._among:
            self._among.remove(self._hook)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def __repr__(self) -> str:
        return f"Hook {str(self._hook.target.selector)!r} {hook_summary(self._hook)}."

    def _repr_html_(self) -> str:
        return page(hook_line(self._hook))
