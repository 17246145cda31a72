"""How a profile's numbers and blocks are worded, the same in each view."""

import math
from collections import Counter
from collections.abc import Sequence

from tensorscope.profiling.result import Block, Cost, Level, Measurements
from tensorscope.record.notation import bytes_text, flops_text, seconds_text, shape_text, shortened
from tensorscope.record.steps import Step
from tensorscope.views.verdict import Badge, Verdict

MEASURES = {
    "seconds": "time",
    "backward_seconds": "backward time",
    "flops": "FLOPs",
    "backward_flops": "backward FLOPs",
    "saved_bytes": "saved",
    "bytes_at_peak": "at the peak",
}
KINDS = {
    "saved": "saved for backward",
    "activation": "of activations",
    "gradient": "of gradients",
    "temporary": "of temporaries",
}


def percent_text(part: float, whole: float | None) -> str:
    share = 100 * part / whole if whole else 0.0
    return "<1%" if 0 < share < 0.5 else f"{share:.0f}%"


def cost_text(found: Measurements, cost: Cost, measure: str, unit: str = "FLOPs") -> str:
    """One of its attributes. Empty if that is nothing, or was not measured."""
    number = getattr(cost, measure)
    if getattr(found, "peak_bytes" if measure == "bytes_at_peak" else measure) is None:
        return ""
    if measure.endswith("flops"):
        if cost.uncounted if measure == "flops" else cost.backward_uncounted:
            return f"≥ {flops_text(number, unit)}" if number else f"? {unit}".rstrip()
        return flops_text(number, unit) if number else ""
    return (seconds_text if measure.endswith("seconds") else bytes_text)(number) if number else ""


def facts(found: Measurements, cost: Cost) -> list[str]:
    """All that is known of it, in phrases such as "12 ms (31%)"."""
    time, backward = (cost_text(found, cost, x) for x in ("seconds", "backward_seconds"))
    saved = cost_text(found, cost, "saved_bytes")
    phrases = (
        time and f"{time} ({percent_text(cost.seconds, found.seconds)})",
        backward and f"backward {backward}",
        cost_text(found, cost, "flops"),
        saved and f"saves {saved}",
    )
    return list(filter(None, phrases))


def step_text(step: Step | None, is_backward: bool = False) -> str:
    if step is None:
        return "the loss" if is_backward else "the call"
    return "the backward of " * is_backward + f"step {step.index} ({step.module}:{step.op})"


def block_text(block: Block) -> str:
    if block.parameter:
        return f"gradient of {block.parameter}"
    origin = f"{block.step.module}:{block.step.op}".lstrip(":") if block.step else "the loss"
    shape = "" if block.shape is None else f" {shape_text(block.shape)}"
    return "backward of " * (block.is_backward and block.step is not None) + origin + shape


def level_text(level: Level) -> str:
    where = shortened(step_text(level.step, level.is_backward), 160)
    return f"Up to {bytes_text(level.peak_bytes)} in {where}, then {bytes_text(level.bytes)}"


def thinned(levels: Sequence[Level], most: int) -> list[tuple[int, Level]]:
    """The highest of each stretch, with its position."""
    width = math.ceil(len(levels) / most) or 1
    stretches = (range(x, min(x + width, len(levels))) for x in range(0, len(levels), width))
    positions = (max(x, key=lambda at: levels[at].peak_bytes) for x in stretches)
    return [(position, levels[position]) for position in positions]


def peak_level(found: Measurements) -> Level | None:
    """The first place at which the peak is reached."""
    return max(found.levels, key=lambda x: x.peak_bytes) if found.peak_bytes else None


def alive_by_kind(found: Measurements) -> list[tuple[str, int]]:
    """The largest first."""
    sizes: Counter[str] = Counter()
    for block in found.alive:
        sizes[block.kind] += block.bytes
    return sizes.most_common()


def profile_verdict(found: Measurements) -> Verdict | None:
    """A profile finds no faults, so it has a verdict only if it left something out."""
    gaps = tuple(found.record.gaps)
    return Verdict((Badge("incomplete", "not fully measured"),), gaps) if gaps else None
