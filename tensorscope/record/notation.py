"""How shapes, dtypes and numbers are written, the same in every message and view."""

import difflib
import math
from collections.abc import Iterable, Sequence

import torch

from tensorscope.record.steps import Statistics


def shape_text(shape: Sequence[object] | None) -> str:
    if shape is None:
        return "(ragged)"
    return f"({', '.join(map(str, shape))}{',' if len(shape) == 1 else ''})"


def dtype_text(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def number_text(number: float) -> str:
    if math.isnan(number):
        return "NaN"
    if math.isfinite(number) and number == int(number) and abs(number) < 1e7:
        return str(int(number))
    return f"{number:.4g}"


def share_text(fraction: float) -> str:
    """With two digits, as in 140%, 0.012% and 3.1e-07."""
    if 0 < fraction < 1e-5:
        return f"{fraction:.1e}"
    return f"{float(f'{100 * fraction:.2g}'):g}%"


def bytes_text(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1024
    return f"{count:.3g} TiB"


def flops_text(count: float, unit: str = "FLOPs") -> str:
    for prefix in ("", "k", "M", "G", "T"):
        if count < 999.5:
            return f"{count:.3g} {prefix}{unit}".rstrip()
        count /= 1000
    return f"{count:.3g} P{unit}"


def counted(count: int, noun: str, plural: str = "") -> str:
    """`1 step`, `1,200 steps`; `2 axes` if the plural is given."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def listed(items: Iterable[object], word: str = "and", most: int = 6) -> str:
    """`a, b and c`, with a count for whatever exceeds `most`."""
    texts = [str(item) for item in items]
    if len(texts) > most:
        texts[most:] = [f"{len(texts) - most:,} more"]
    return f"{', '.join(texts[:-1])} {word} {texts[-1]}" if len(texts) > 1 else "".join(texts)


def shortened(text: str, most: int) -> str:
    """The text on one line, of at most `most` characters."""
    text = " ".join(text.split())
    return text if len(text) <= most else text[: most - 1] + "…"


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choices, with a leading space; empty if none is near."""
    near = difflib.get_close_matches(word, list(choices), n=3, cutoff=0.6)
    return f" Did you mean {listed(map(repr, near), 'or')}?" if near else ""


def seconds_text(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:,.1f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.0f} µs"


def statistics_text(stats: Statistics) -> str:
    moments = zip(("min", "max", "mean", "std"), stats, strict=False)
    parts = [f"{name} {number_text(number)}" for name, number in moments if not math.isnan(number)]
    return ", ".join(filter(None, [*parts, nonfinite_text(stats)])) or "empty"


def nonfinite_text(stats: Statistics | None) -> str:
    """`3 NaN and 1 inf`; empty if there are none."""
    counts = (("NaN", stats.nan), ("inf", stats.inf)) if stats else ()
    return listed(f"{count:,} {name}" for name, count in counts if count)
