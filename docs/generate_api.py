"""Prints docs/api.md from the package: `python docs/generate_api.py > docs/api.md`."""

import functools
import inspect
from collections.abc import Iterator

import tensorscope as ts

INTRODUCTION = """\
# API

These are the public names, after `import tensorscope as ts`. `help()` on a name gives its arguments
and an example. This page is written by `generate_api.py`.

## What a release promises

- A program that follows this manual keeps working in later releases. That covers the names, magics,
  flags, check codes and table columns that the manual shows.
- Such a program is broken only where users gain by it, and [CHANGELOG.md](../CHANGELOG.md) then
  gives the upgrade step.
- Everything else changes freely.
- Whatever you saved with a release opens, whole, in every later release, either unchanged or
  through a tested migration. The only format version is
  [`.tscope` 1](saving.md#the-format)."""
PROPERTIES = (property, functools.cached_property)


def page() -> Iterator[str]:
    public = {name: getattr(ts, name) for name in ts.__all__}
    classes = {name: x for name, x in public.items() if inspect.isclass(x)}
    errors = {name: x for name, x in classes.items() if issubclass(x, Exception)}
    yield INTRODUCTION
    yield "## Functions"
    yield table(
        {f"ts.{name}{parameters(x)}": x for name, x in public.items() if name not in classes}
    )
    for name, kind in classes.items():
        if name not in errors:
            yield from (f"## {name}", summary(kind), table(dict(members(kind))))
    yield "## Errors"
    yield table(
        {f"{n}({', '.join(b.__name__ for b in x.__bases__)})": x for n, x in errors.items()}
    )


def members(kind: type) -> Iterator[tuple[str, object]]:
    for name, member in vars(kind).items():
        if name.startswith("_"):
            continue
        if isinstance(member, PROPERTIES):
            yield name, member
        else:
            yield name + parameters(getattr(kind, name)), getattr(kind, name)


def parameters(function: object) -> str:
    given = inspect.signature(function).parameters.values()
    return str(
        inspect.Signature([x.replace(annotation=x.empty) for x in given if x.name != "self"])
    )


def summary(thing: object) -> str:
    return " ".join((inspect.getdoc(thing) or "").partition("\n\n")[0].split())


def table(rows: dict[str, object]) -> str:
    lines = (f"| `{name}` | {summary(x)} |" for name, x in rows.items())
    return "\n".join(["| Name | |", "| --- | --- |", *lines])


if __name__ == "__main__":
    print(*page(), sep="\n\n")
