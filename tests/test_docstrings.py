"""`help()` is enough to call anything public."""

import inspect
import re

import pytest

import tensorscope as ts


def public_things():
    for name in ts.__all__:
        yield name, (thing := getattr(ts, name))
        for member, value in vars(thing).items() if inspect.isclass(thing) else ():
            is_member = isinstance(value, property) or inspect.isroutine(value)
            if is_member and not member.startswith("_"):
                yield f"{name}.{member}", getattr(thing, member)


THINGS = dict(public_things())


def documented_parameters(function):
    section = re.search(r"(?m)^Args:\n((?: .*\n?)+)", inspect.getdoc(function))
    return re.findall(r"(?m)^    \**(\w+): \S", section[1]) if section else []


def test_everything_has_a_docstring():
    assert [name for name, thing in THINGS.items() if not thing.__doc__] == []


@pytest.mark.parametrize(
    "name", [name for name, x in THINGS.items() if inspect.isroutine(x) and callable(x)]
)
def test_each_parameter_is_documented_in_order(name):
    parameters = [x for x in inspect.signature(THINGS[name]).parameters if x != "self"]
    assert documented_parameters(THINGS[name]) == parameters
