"""The tree that a report is made of, and its two renderings.

Every string in it is text, never markup. A notebook that is not trusted loses the style element,
so the HTML must read well without it.
"""

import functools
import html
from collections.abc import Iterable, Iterator
from importlib.resources import files

_STYLE = " ".join(files(__package__).joinpath("style.css").read_text(encoding="utf-8").split())


class Element:
    """A node of the tree. `Element("td.num.error", x)` is a cell with two classes of `style.css`.

    Args:
        name: The HTML tag and its classes. Empty for children that need no tag around them.
        *children: Strings, elements, None for nothing, or iterables of these. An iterable is read
            only when it is rendered, so text does not pay for what only HTML shows.
        text: What text shows instead of the children.
        separator: What text puts between the children.
        **attributes: The tag's attributes. None leaves one out.
    """

    def __init__(
        self,
        name: str,
        /,
        *children: object,
        text: str | None = None,
        separator: str = "",
        **attributes: object,
    ) -> None:
        self.name, self._children, self._attributes = name, children, attributes
        self._text, self._separator = text, separator

    @functools.cached_property
    def children(self) -> "list[Element | str]":
        return list(_flattened(self._children))

    def text(self) -> str:
        if self._text is not None:
            return self._text
        return self._separator.join(filter(None, map(text_of, self.children)))

    def html(self) -> str:
        inner = "".join(html.escape(x) if isinstance(x, str) else x.html() for x in self.children)
        tag, *classes = self.name.split(".")
        named = self._attributes | {"class": " ".join(f"ts-{x}" for x in classes if x) or None}
        pairs = (f' {key}="{html.escape(str(x))}"' for key, x in named.items() if x is not None)
        return f"<{tag}{''.join(pairs)}>{inner}</{tag}>" if tag else inner


class Report(Element):
    """The root of a tree: all that one object shows."""

    def __init__(self, *children: object, separator: str = "\n\n") -> None:
        super().__init__("", *children, separator=separator)

    def html(self) -> str:
        classes = "ts-page tex2jax_ignore mathjax_ignore"  # MathJax would read a `$` in a name
        return f'<div class="{classes}"><style>{_STYLE}</style>{super().html()}</div>'


def text_of(child: Element | str) -> str:
    return child if isinstance(child, str) else child.text()


def _flattened(children: Iterable[object]) -> Iterator[Element | str]:
    for child in children:
        if isinstance(child, Element | str):
            yield child
        elif isinstance(child, Iterable):
            yield from _flattened(child)
        elif child is not None:
            yield str(child)
