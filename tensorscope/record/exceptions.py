"""Reads the user's exceptions, whose classes may refuse attributes or fail to print."""

from collections.abc import Iterator
from types import TracebackType


def exception_chain(error: BaseException | None, explicit: bool = False) -> list[BaseException]:
    """The error, then what it was raised from, and so on.

    With `explicit`, only `raise ... from` counts, and not an error that was being handled.
    """
    links: dict[int, BaseException] = {}
    while error is not None and id(error) not in links:
        links[id(error)] = error
        error = error.__context__ if error.__cause__ is None and not explicit else error.__cause__
    return list(links.values())


def traceback_entries(error: BaseException) -> Iterator[TracebackType]:
    """The entries of the error's own traceback, outermost first."""
    entry = error.__traceback__
    while entry is not None:
        yield entry
        entry = entry.tb_next


def message_of(error: BaseException) -> str:
    """`str(error)`, or what Python itself prints if that raises."""
    try:
        return str(error)
    except Exception:
        return "<exception str() failed>"


def add_note(error: BaseException, note: str) -> None:
    """`error.add_note`, which a frozen dataclass refuses."""
    vars(error).setdefault("__notes__", []).append(note)
