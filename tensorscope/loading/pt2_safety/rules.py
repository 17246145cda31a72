"""Building blocks for an allow-list over JSON. A rule returns nothing, or raises."""

import re
from collections.abc import Callable
from typing import Any

from tensorscope.record.notation import shortened

Rule = Callable[[Any], None]


class NotAllowedError(Exception):
    """Something in a file is not on the allow-list. The message names it, as a noun phrase."""

    def __init__(self, kind: str, found: object) -> None:
        super().__init__(f"{kind} {shortened(repr(found), 80)}")


def of_type(*kinds: type) -> Rule:
    """Exactly one of these types. Torch itself checks none."""

    def check(found: Any) -> None:
        if type(found) not in kinds:
            raise NotAllowedError("the unexpected value", found)

    return check


def text_that(kind: str, is_allowed: Callable[[str], object]) -> Rule:
    """A string that passes the test. `kind` names it in the refusal."""

    def check(found: Any) -> None:
        if not (isinstance(found, str) and is_allowed(found)):
            raise NotAllowedError(kind, found)

    return check


def matching(kind: str, pattern: str) -> Rule:
    return text_that(kind, re.compile(pattern, re.ASCII).fullmatch)


def optional(rule: Rule) -> Rule:
    return lambda found: None if found is None else rule(found)


def list_of(rule: Rule) -> Rule:
    def check(found: Any) -> None:
        of_type(list)(found)
        for member in found:
            rule(member)

    return check


def dict_of(key_rule: Rule, value_rule: Rule) -> Rule:
    def check(found: Any) -> None:
        of_type(dict)(found)
        for key, member in found.items():
            key_rule(key)
            value_rule(member)

    return check


def fields(**rules: Rule) -> Rule:
    """An object with some of these fields. A field that a later torch adds must be empty."""

    def check(found: Any) -> None:
        of_type(dict)(found)
        for key, member in found.items():
            if key in rules:
                rules[key](member)
            elif member not in (None, False, "", [], {}):
                raise NotAllowedError("the field", key)

    return check


def one_of(**rules: Rule) -> Rule:
    """An object with exactly one of these fields, which is how torch writes a union."""

    def check(found: Any) -> None:
        if type(found) is not dict or len(found) != 1:
            raise NotAllowedError("the unexpected value", found)
        ((key, member),) = found.items()
        if key not in rules:
            raise NotAllowedError("a value of the kind", key)
        rules[key](member)

    return check
