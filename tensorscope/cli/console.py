"""What a command tells the terminal, and the shell."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

FINE, FAULTY, UNUSABLE, INCOMPLETE = 0, 1, 2, 3


def say(message: str) -> None:
    """One line on stderr, in one write, so that the lines of several ranks do not mix."""
    sys.stderr.write(f"tensorscope: {' '.join(map(str.strip, message.splitlines()))}\n")


@contextmanager
def plain_warnings() -> Iterator[None]:
    """There is no line of the user's for a warning to point at."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: say(str(message))
        yield
