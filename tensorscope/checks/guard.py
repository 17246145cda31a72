"""Keeps a check that crashes from stopping the others, or from reading as "no findings"."""

import os
from dataclasses import dataclass

from tensorscope.record.exceptions import add_note, message_of
from tensorscope.record.notation import shortened
from tensorscope.record.steps import Gap, Record

_RAISED_UNDER_PYTEST = "One of Tensorscope's checks crashed. Outside pytest the run would go on."


@dataclass(slots=True)
class guarded:
    """A context manager for a check. If that raises, the record gets a gap and the code goes on.

    Under pytest the error is raised, so that no test passes on a check that did not finish.

    Attributes:
        record: The run that is being checked.
        check: The subject of the gap's sentence, such as "The NaN check".
    """

    record: Record
    check: str

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        add_crash(self.record, self.check, error)
        if "PYTEST_CURRENT_TEST" not in os.environ:
            return True
        if not is_check_crash(error):
            add_note(error, _RAISED_UNDER_PYTEST)
        return False


def add_crash(record: Record, check: str, error: Exception) -> None:
    """Add a gap for this check's error, once however many steps it crashes on."""
    start = f"{check} crashed with {type(error).__name__}"
    if not any(gap.text.startswith(start) for gap in record.gaps):
        text = f"{start}: {shortened(message_of(error), 200)}".rstrip(": .")
        record.add_gap(Gap("crashed", f"{text}."))


def is_check_crash(error: BaseException) -> bool:
    """Whether `guarded` raised this. From an observer it arrives as if it were the model's."""
    return _RAISED_UNDER_PYTEST in vars(error).get("__notes__", ())
