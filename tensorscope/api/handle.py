"""What `scope.hook` returns."""

from typing import Self

from tensorscope.hooks.runner import Hook
from tensorscope.views.reports.scope import hook_report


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
        """Take the hook off its scope. Doing so twice is harmless."""
        if self._hook in self._among:
            self._among.remove(self._hook)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def __repr__(self) -> str:
        return hook_report(self._hook).text()

    def _repr_html_(self) -> str:
        return hook_report(self._hook).html()
