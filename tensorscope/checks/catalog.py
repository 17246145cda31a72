"""Every check, by its stable code. The docs' list of checks is generated from this."""

from __future__ import annotations

from dataclasses import dataclass

from tensorscope.checks.operands import Suspect

CHECKS: dict[str, Check] = {}


@dataclass(frozen=True)
class Check:
    """A condition that can be broken. Calling it says that it was."""

    code: str
    description: str
    severity: str = "error"

    def __call__(self, details: str, *suspects: Suspect, hint: str = "") -> Violation:
        return Violation(self, details, suspects, hint)


@dataclass(frozen=True)
class Violation:
    """One way in which a call broke a check, before it has a place or a cause."""

    check: Check
    details: str
    suspects: tuple[Suspect, ...] = ()
    hint: str = ""


def define(code: str, description: str, severity: str = "error") -> Check:
    """Add a check to the catalogue.

    Args:
        code: Its stable name, as in the `check` column.
        description: The condition, in a sentence.
        severity: "error" or "warning".

    Raises:
        ValueError: If the code is taken.
    """
    if code in CHECKS:
        raise ValueError(f"The check code {code!r} is taken.")
    CHECKS[code] = Check(code, description, severity)
    return CHECKS[code]


UNEXPLAINED = define("unexplained", "The call raised an error that no rule explains.")
NOT_A_TENSOR = define("not-a-tensor", "An argument that must be a tensor is something else.")
