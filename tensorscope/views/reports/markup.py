"""HTML in which every string is text unless it was built here.

A notebook that is not trusted loses the style element, so the markup must read well without it.
"""

import html
import re
from collections.abc import Iterable
from importlib.resources import files

_STYLE = " ".join(files(__package__).joinpath("style.css").read_text(encoding="utf-8").split())
_CODE = re.compile(r"`([^`]*)`")
_SHAPE = re.compile(r"(\(\d+(?:, \d+){1,5}\))")


class Html(str):
    """Markup that is safe to emit as it is."""

    __slots__ = ()


def tag(name: str, *children: object, **attributes: object) -> Html:
    """`tag("td.num.bad", x)` is a cell with two classes. Children may be nested, or None."""
    element, *classes = name.split(".")
    if classes := [f"ts-{word}" for word in classes if word]:
        attributes["class"] = " ".join(classes)
    pairs = "".join(
        f' {key.replace("_", "-")}="{html.escape(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Html(f"<{element}{pairs}>{joined(children)}</{element}>")


def prose(text: str) -> Html:
    """A sentence in which pairs of backticks mark code."""
    pieces = enumerate(_CODE.split(text))
    return joined(tag("code", x) if index % 2 else _unbroken_shapes(x) for index, x in pieces)


def unstyled(text: str) -> Html:
    """Punctuation that shows only where there is no stylesheet to lay things out."""
    return tag("span.unstyled", text)


def page(*children: object) -> Html:
    """The extra classes keep MathJax from reading a `$` in the user's text."""
    classes = "ts-page tex2jax_ignore mathjax_ignore"
    return Html(f'<div class="{classes}"><style>{_STYLE}</style>{joined(children)}</div>')


def joined(children: Iterable[object]) -> Html:
    return Html("".join(_markup(child) for child in children if child is not None))


def _unbroken_shapes(text: str) -> Html:
    pieces = enumerate(_SHAPE.split(text))
    return joined(tag("span.unbroken", x) if index % 2 else x for index, x in pieces)


def _markup(child: object) -> str:
    if isinstance(child, Html):
        return child
    if isinstance(child, Iterable) and not isinstance(child, str):
        return joined(child)
    return html.escape(str(child))
