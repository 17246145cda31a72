"""A matrix's picture with tokens along its sides."""

import math
from collections.abc import Sequence

from tensorscope.record.notation import shortened
from tensorscope.views.reports import parts
from tensorscope.views.reports.tree import Element

MAX_LABELS = 40  # along one side


def visible(token: str) -> str:
    """A token on one short line, with its spaces and line breaks to be seen."""
    text = token.strip(" ") or "␣" * len(token)
    return shortened("".join(x if x.isprintable() else repr(x)[1:-1] for x in text), 14)


def with_tokens(
    picture: Element,
    tokens: tuple[Sequence[str], Sequence[str]],
    block: tuple[int, int] = (1, 1),
    corner: object = None,
) -> Element:
    """`tokens` are those of the rows and of the columns, one for each `block` of positions."""
    sides = _labels("columns", tokens[1], block[1]), _labels("rows", tokens[0], block[0])
    return Element("div.with-tokens", Element("div.corner.muted", corner), sides, picture)


def _labels(side: str, tokens: Sequence[str], block: int) -> Element:
    """Of a long row, every so many, each with its position at the start of its stretch."""
    every = math.ceil(len(tokens) / MAX_LABELS) or 1
    is_sparse = every * block > 1
    spans = (
        Element(
            "span",
            visible(tokens[n]),
            Element("span.muted", f" {n * block}")
            if is_sparse and tokens[n] != str(n * block)
            else None,
            parts.unstyled(" "),
            style=f"flex:{min(every, len(tokens) - n)} 0 0",
            title=f"{n * block}: {tokens[n]!r}",
        )
        for n in range(0, len(tokens), every)
    )
    return Element(f"div.tokens.{side}" + ".sparse" * is_sparse, spans)
