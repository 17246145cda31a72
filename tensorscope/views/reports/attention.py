"""The report of an attention: a small map for each head, and one enlarged with its tokens."""

import math
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F

from tensorscope.inspection.attention import AttentionMaps
from tensorscope.record.notation import counted, shortened
from tensorscope.views.pictures import shaded_png
from tensorscope.views.reports import parts
from tensorscope.views.reports.tree import Element, Report

_PIXELS = 600_000  # in all heads together, which keeps a page under 1 MB
_MOST_PIXELS, _SMALL_PIXELS = 256, 32  # along one side
_MOST_LABELS = 40
_CELL, _SIDE = 24, 560  # on the page


def attention_report(maps: AttentionMaps, sample: int, head: int) -> Report:
    samples, heads, queries, keys = maps.weights.shape
    facts = [
        counted(heads, "head"),
        f"{counted(queries, 'query', 'queries')} by {counted(keys, 'key')}",
        f"sample {sample} of {samples}" * (samples > 1),
        f"step {maps.step}" + f", one of {maps.calls} calls" * (maps.calls > 1),
    ]
    title = f"Attention of {maps.name}" if maps.name else "Attention"
    note = "The weights are rebuilt from the arguments of a fused kernel." * maps.is_rebuilt
    return Report(
        parts.heading(f"{title}: {', '.join(filter(None, facts))}.", title, *facts),
        parts.html_only(_heads(maps, sample, head), parts.paragraph(note, "note")),
    )


def visible(token: str) -> str:
    """A token on one short line, with its spaces and line breaks to be seen."""
    text = token.strip(" ") or "␣" * len(token)
    return shortened("".join(x if x.isprintable() else repr(x)[1:-1] for x in text), 14)


def reduced(weights: torch.Tensor, most: int) -> tuple[torch.Tensor, tuple[int, int]]:
    """Each head's largest weight in each block, so a thin line stays in view, and the block."""
    rows, columns = (math.ceil(x / most) for x in weights.shape[-2:])
    return F.max_pool2d(weights, (rows, columns), ceil_mode=True), (rows, columns)


def _heads(maps: AttentionMaps, sample: int, chosen: int) -> Iterator[Element]:
    """Radio buttons choose the head, so that it needs no script."""
    weights = maps.weights[sample]
    if not weights.numel():
        return
    large, block = reduced(weights, min(_MOST_PIXELS, math.isqrt(_PIXELS // len(weights))))
    small, _ = reduced(large, _SMALL_PIXELS)
    height, width = (min(x * _CELL, _SIDE) for x in weights.shape[1:])
    choices, pictures = [], []
    for head, (thumb, picture) in enumerate(zip(small, large, strict=True)):
        top, is_capped = _full_shade(picture)
        button = Element("input", type="radio", name="head", checked="" if head == chosen else None)
        image = _image(thumb / top, f"head {head}", 56, 56)
        choices.append(Element("label", button, image, Element("span", head)))
        caption = (
            f"head {head}: from 0 to {top:.2g}{' or more' * is_capped}, shaded by the square root"
        )
        caption += f"; the largest of each {block[0]} by {block[1]}" * (block != (1, 1))
        caption += "; magenta: NaN" * bool(picture.isnan().any())
        shown = _image(picture / top, caption, width, height), Element("div.muted", caption)
        pictures.append(Element("div", shown))
    rules = (
        f".ts-attention:has(label:nth-child({n}) :checked) .ts-maps > :nth-child({n})"
        for n in range(1, len(weights) + 1)
    )
    enlarged = Element(
        "div.enlarged",
        Element("div.corner.muted", "keys →", Element("div", "queries ↓")),
        _labels("keys", maps.keys[sample], f"width:{width}px"),
        _labels("queries", maps.queries[sample], f"height:{height}px"),
        Element("div.maps", pictures),
    )
    yield _Style(",".join(rules) + "{display:block}")
    yield Element("form.attention", Element("div.heads", choices), enlarged)


def _full_shade(picture: torch.Tensor) -> tuple[float, bool]:
    """In a long sequence the first rows, which see few keys, would make all the rest pale."""
    seen = picture[picture > 0]
    if not seen.numel():
        return 1.0, False
    top = seen.max() if max(picture.shape) <= _MOST_LABELS else seen.quantile(0.99)
    return float(top), bool(top < seen.max())


class _Style(Element):
    """Rules that hold nothing of the user's. Escaping would spoil their selectors."""

    def __init__(self, rules: str) -> None:
        super().__init__("style", text="")
        self._rules = rules

    def html(self) -> str:
        return f"<style>{self._rules}</style>"


def _image(shares: torch.Tensor, text: str, width: int, height: int) -> Element:
    size = f"width:{width}px;height:{height}px"
    return Element("img", src=shaded_png(shares.sqrt()), alt=text, style=size)


def _labels(side: str, tokens: Sequence[str], size: str) -> Element:
    """Of a long row, every so many, each at the start of its stretch."""
    every = math.ceil(len(tokens) / _MOST_LABELS)
    spans = (
        Element(
            "span",
            visible(tokens[n]),
            parts.unstyled(" "),
            style=f"flex:{min(every, len(tokens) - n)} 0 0",
            title=f"{n}: {tokens[n]!r}",
        )
        for n in range(0, len(tokens), every)
    )
    return Element(f"div.tokens.{side}" + ".sparse" * (every > 1), spans, style=size)
