"""Reads the operands of a step in a finished record, and what produced them."""

from collections.abc import Callable, Iterable, Sequence

import torch

from tensorscope.checks.operand_names import operand_names
from tensorscope.checks.operands import Operand
from tensorscope.record.function_steps import before_return
from tensorscope.record.notation import listed
from tensorscope.record.op_traits import CASTS, REARRANGING, SLICES, TAKES_TEMPLATE
from tensorscope.record.steps import Record, Site, Step, Value

_PASSING = REARRANGING | SLICES | CASTS | {"getitem", "dropout"}
_MAX_LAYERS_NAMED = 3


def unrearranged(value: Value, record: Record, also: frozenset[str] = frozenset()) -> Value:
    """The value before any steps that only moved, picked, dropped or converted its elements.

    The ops in `also` are passed too, where all their operands were made at one place.
    """
    while value.step is not None and value.before is None:
        step = record.steps[value.step]
        if inner := before_return(step, value):
            value = inner
            continue
        places = {x if x.step is None else record.steps[x.step].site for x in step.operands}
        passes = step.op in _PASSING or (step.op in also and len(places) == 1)
        if not passes or not step.operands:
            break
        value = step.operands[0]
    return value


def named_operands(step: Step) -> list[Operand]:
    """The step's operands under the user's names. Their elements cannot be read."""
    nothing = torch.empty(0, device="meta")  # the run is over, and these checks read no elements
    return [
        Operand(name, x, nothing)
        for name, x in zip(operand_names(step), step.operands, strict=True)
    ]


def carried(step: Step) -> Sequence[Value]:
    """The operands whose elements go into the result, and not only their shape, dtype or device."""
    if step.op.endswith("_like") or step.op.startswith("new_"):
        return step.operands[1:]
    return step.operands[:1] if step.op in TAKES_TEMPLATE else step.operands


def parents(value: Value, record: Record) -> Sequence[Value]:
    """The values that this one's elements were computed from."""
    own = () if value.step is None else carried(record.steps[value.step])
    return own if value.before is None else [*own, value.before]


def upstream(
    values: Iterable[Value], record: Record, passes: Callable[[Value], bool] = lambda value: True
) -> dict[Value, None]:
    """These values and all that they were computed from, the nearest first.

    One for which `passes` is false is included, but what lies behind it is not.
    """
    found = dict.fromkeys(values)
    pending = list(found)
    for value in pending:  # grows as it goes
        for parent in parents(value, record) if passes(value) else ():
            if parent not in found:
                found[parent] = None
                pending.append(parent)
    return found


def has_weights(step: Step) -> bool:
    """Whether it applies a parameter to something else, as a layer does."""
    return len(step.operands) > 1 and any(x.origin == "parameter" for x in step.operands)


def is_state(value: Value) -> bool:
    """Whether it is a parameter or a buffer of some module."""
    return bool(value.name) and value.origin != "input"


def is_zero(value: Value) -> bool:
    """Whether it was measured, and every element was 0."""
    return value.stats is not None and value.stats.min == value.stats.max == 0


def name_of(value: Value, record: Record) -> str:
    """The name of a tensor from outside: its path in the model, or else the user's variable."""
    reader = None if value.name else next((x for x in record.steps if value in x.operands), None)
    return operand_names(reader)[reader.operands.index(value)] if reader else value.name


def line_of(site: Site) -> tuple[object, ...]:
    """A key for one line as the user reached it. Python 3.11 changes a hot call's offset."""
    return site.file, site.line, site.own.file, site.own.line


def layers_phrase(parameters: Iterable[str]) -> str:
    """As in: `body.0`, `body.2` and `gain`. A weight or a bias goes by its layer's name."""
    plain = (x.replace("parametrizations.", "").partition(".original")[0] for x in parameters)
    parts = (name.rpartition(".") for name in plain)
    layers = (x[0] if x[0] and x[2].startswith(("weight", "bias")) else "".join(x) for x in parts)
    return listed((f"`{name}`" for name in dict.fromkeys(layers)), most=_MAX_LAYERS_NAMED)
