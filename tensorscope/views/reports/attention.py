"""The report of an attention: a small map for each head, and one enlarged with its tokens."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F

from tensorscope.inspection.attention import AttentionMaps
from tensorscope.record.notation import counted
from tensorscope.views.pictures import shaded_png
from tensorscope.views.reports import parts
from tensorscope.views.reports.token_labels import MAX_LABELS, with_tokens
from tensorscope.views.reports.tree import Element, Report

_PIXELS = 480_000  # in all heads together, which keeps a page under 1 MB
_MAX_PIXELS, _SMALL_PIXELS = 256, 48  # along one side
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


def reduced(weights: torch.Tensor, most: int) -> tuple[torch.Tensor, tuple[int, int]]:
    """Each head's largest weight in each block, so a thin line stays in view, and the block."""
    rows, columns = (math.ceil(x / most) for x in weights.shape[-2:])
    return F.max_pool2d(weights, (rows, columns), ceil_mode=True), (rows, columns)


def thumbnails(weights: torch.Tensor) -> list[str]:
    """A small PNG of each head, at its own scale."""
    small, _ = reduced(weights, min(_SMALL_PIXELS, math.isqrt(_PIXELS // 4 // len(weights))))
    return [shaded_png((x / full_shade(x)[0]).sqrt()) for x in small]


def _heads(maps: AttentionMaps, sample: int, chosen: int) -> Iterator[Element]:
    """Radio buttons choose the head, so that it needs no script."""
    weights = maps.weights[sample]
    if not weights.numel():
        return
    large, block = reduced(weights, min(_MAX_PIXELS, math.isqrt(_PIXELS // len(weights))))
    height, width = (min(x * _CELL, _SIDE) for x in weights.shape[1:])
    choices, pictures, captions = [], [], []
    for head, (thumb, picture) in enumerate(zip(thumbnails(weights), large, strict=True)):
        top, is_capped = full_shade(picture)
        button = Element("input", type="radio", name="head", checked="" if head == chosen else None)
        image = _image(thumb, f"head {head}", 56, 56)
        choices.append(Element("label", button, image, Element("span", head)))
        caption = (
            f"head {head}: from 0 to {top:.2g}{' or more' * is_capped}, shaded by the square root"
        )
        caption += f"; the largest of each {block[0]} by {block[1]}" * (block != (1, 1))
        caption += "; magenta: NaN" * bool(picture.isnan().any())
        pictures.append(_image(shaded_png((picture / top).sqrt()), caption, width, height))
        captions.append(Element("div", caption))
    rules = (
        f".ts-attention:has(label:nth-child({n}) :checked) .ts-by-head > :nth-child({n})"
        for n in range(1, len(weights) + 1)
    )
    corner = "keys →", Element("div", "queries ↓")
    tokens = maps.queries[sample], maps.keys[sample]
    enlarged = with_tokens(Element("div.by-head", pictures), tokens, corner=corner)
    yield _Style(",".join(rules) + "{display:block!important}")
    yield Element(
        "form.attention",
        Element("div.heads", choices),
        Element("div.enlarged", enlarged, Element("div.by-head.muted", captions)),
    )


def full_shade(picture: torch.Tensor) -> tuple[float, bool]:
    """In a long sequence the first rows, which see few keys, would make all the rest pale."""
    seen = picture[picture > 0]
    if not seen.numel():
        return 1.0, False
    top = seen.max() if max(picture.shape) <= MAX_LABELS else seen.quantile(0.99)
    return float(top), bool(top < seen.max())


class _Style(Element):
    """Rules that hold nothing of the user's. Escaping would spoil their selectors."""

    def __init__(self, rules: str) -> None:
        super().__init__("style", text="")
        self._rules = rules

    def html(self) -> str:
        return f"<style>{self._rules}</style>"


def _image(url: str, text: str, width: int, height: int) -> Element:
    size = f"width:{width}px;height:{height}px"
    return Element("img", src=url, alt=text, style=size)
