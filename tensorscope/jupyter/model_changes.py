"""Tells whether the models behind a result have changed, by as few walks over them as will do.

Only the user's code changes a model. So a result's first fingerprints can wait until that code is
about to run again, and all results share one walk for as long as it does not.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tensorscope.jupyter.fingerprint import Fingerprint, fingerprint

MAX_AT_ONCE = 5000  # modules. A longer walk would hold up the cells and requests behind it

Roots = Sequence[object]  # what leads to one model


@dataclass(eq=False)
class _Followed:
    """What is known of the models of one result.

    Attributes:
        models_of: Finds them, given the result, which must not be kept alive from here.
        changed: The first part that differed at the latest look.
        is_due: Whether the user's code has run since that look.
        is_wanted: Whether a front end is waiting for the next.
    """

    models_of: Callable[[Any], Sequence[Roots]]
    first: list[Fingerprint] | None = None
    changed: str = ""
    is_due: bool = False
    is_wanted: bool = False


class ModelChanges:
    """Follows the models of results from one run of the user's code to the next."""

    def __init__(self) -> None:
        self._followed = weakref.WeakKeyDictionary[object, _Followed]()
        self._walks: dict[tuple[int, ...], tuple[Roots, Fingerprint]] = {}  # by the roots' ids

    def follow(self, result: object, models_of: Callable[[Any], Sequence[Roots]]) -> None:
        """Take the result to be of its models as they are now. Further calls do nothing."""
        self._followed.setdefault(result, _Followed(models_of))

    def changed_part(self, result: object) -> str | None:
        """Such as "weights", or empty. None if only `catch_up` will tell."""
        if (followed := self._followed.get(result)) is None or not followed.is_due:
            return followed.changed if followed else ""
        if sum(x.modules for x in followed.first or ()) > MAX_AT_ONCE:
            followed.is_wanted = True
            return followed.changed or None
        self._look(result, followed)
        return followed.changed

    @property
    def is_behind(self) -> bool:
        """Whether `catch_up` has anything to do."""
        return any(x.first is None or x.is_wanted for x in self._followed.values())

    def catch_up(self) -> bool:
        """Make the walks that were put off, and return whether a front end was waiting for one."""
        was_wanted = any(x.is_wanted for x in self._followed.values())
        for result, followed in list(self._followed.items()):
            if followed.first is None or followed.is_wanted:
                self._look(result, followed)
        return was_wanted

    def before_users_code(self) -> None:
        """It is the last chance to see how the models of a new result stand."""
        try:
            for result, followed in list(self._followed.items()):
                if followed.first is None:
                    self._look(result, followed)
        finally:
            self._walks.clear()

    def after_users_code(self) -> None:
        """Any model may have changed."""
        self._walks.clear()
        for followed in list(self._followed.values()):
            followed.is_due = followed.first is not None

    def _look(self, result: object, followed: _Followed) -> None:
        """A part that is missing at either time tells nothing."""
        models = list(map(self._walk, followed.models_of(result)))
        first = followed.first = models if followed.first is None else followed.first
        changed = (
            part
            for then, now in zip(first, models, strict=False)
            for part, number in now.parts.items()
            if then.parts.get(part, number) != number
        )
        followed.changed, followed.is_due, followed.is_wanted = next(changed, ""), False, False

    def _walk(self, roots: Roots) -> Fingerprint:
        if (key := tuple(map(id, roots))) not in self._walks:
            self._walks[key] = roots, fingerprint(*roots) if roots else Fingerprint({}, 0)
        return self._walks[key][1]


model_changes = ModelChanges()
