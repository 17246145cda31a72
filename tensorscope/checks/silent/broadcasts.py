"""Tells a column that met a flat tensor by accident from an outer product that is meant."""

import torch

from tensorscope.checks.catalog import define
from tensorscope.checks.lineage.axes import as_list
from tensorscope.checks.lineage.search import SearchCache, find_cause, setters
from tensorscope.checks.lineage.tracked import shape_of
from tensorscope.checks.located import finding
from tensorscope.checks.operands import Size
from tensorscope.checks.silent.producers import named_operands, unrearranged
from tensorscope.record.findings import Finding
from tensorscope.record.notation import shape_text
from tensorscope.record.op_traits import REDUCTIONS, RESHAPES, draws_random_numbers
from tensorscope.record.steps import Record, Step, Value

OUTER_BROADCAST = define(
    "outer-broadcast",
    "A column met a flat tensor of its length, and broadcast to all pairs.",
    "warning",
)

PAIRWISE_LOSSES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")

_TABLE_READERS = {"softmax", "matmul", "mm", "triu", "tril", "diag", "diagonal", "fill_diagonal_"}
_TABLE_READERS |= {"argmin", "argsort", "sort", "topk"}
_SQUARES = (["square"], ["pow"], ["mul"])
_HORIZON = 12  # how many steps after the broadcast are searched for what it was for


def outer_broadcast(step: Step, record: Record, cache: SearchCache) -> Finding | None:
    """A finding if this step paired a column with a flat tensor, and does not seem to mean it."""
    if len(step.operands) != 2 or step.operands[0].shape == step.operands[1].shape:
        return None
    flat, column = step.operands
    if len(shape_of(flat)) > len(shape_of(column)):
        flat, column = column, flat
    if (axis := _spare_axis(shape_of(column), shape_of(flat))) is None:
        return None
    if step.op not in PAIRWISE_LOSSES and _is_deliberate(step, column, axis, flat, record, cache):
        return None
    short, long = sorted(named_operands(step), key=lambda operand: operand.ndim)
    grown = shape_text(torch.broadcast_shapes(long.shape, short.shape))
    violation = OUTER_BROADCAST(
        f"{long.is_shape} and {short.is_shape}, so `{step.op}` works on {grown} pairs.",
        Size(long, axis),
        Size(short, axis - 1),
        hint=f"Give them one shape, as with `squeeze({axis})` on {long}.",
    )
    cause = find_cause(violation.suspects[:1], record, step, step.index, cache)
    return finding(violation, cause=cause)


def _spare_axis(long: tuple[int, ...], short: tuple[int, ...]) -> int | None:
    """The axis of size 1 that alone sets the shapes apart, and makes the one before it pair up."""
    for axis in range(1, len(long)) if len(long) == len(short) + 1 else ():
        if long == (*short[:axis], 1, *short[axis:]) and long[axis - 1] > 1:
            return axis
    return None


def _is_deliberate(
    step: Step, column: Value, axis: int, flat: Value, record: Record, cache: SearchCache
) -> bool:
    """An outer product is written with oneself, against a table, or by adding the axis."""
    if unrearranged(flat, record) is unrearranged(column, record):
        return True
    if any(all(map(_is_table, setters(x, axis - 1, record, cache))) for x in (column, flat)):
        return True
    makers = [x for x in setters(column, axis, record, cache) if isinstance(x, Step)]
    if axis < len(shape_of(flat)):  # inner axes of 1 are how masks spread over heads or channels
        return not any("conv" in x.op for x in makers)
    readers = _readers(step, record)
    if any(x.op in _TABLE_READERS for x in readers):
        return True
    if any(x.op in RESHAPES or (x.op == "getitem" and None in as_list(x.args[1])) for x in makers):
        return not _is_error_measure(step, readers, flat, record)
    # The norms in a matrix of distances or cosines.
    both_reduced = any(x.op in REDUCTIONS for x in makers) and _is_reduced(flat, record)
    meets_products = not readers or any(len(set(x.operands)) > 1 for x in readers)
    return both_reduced and step.op in ("add", "mul") and meets_products


def _is_table(setter: Step | Value) -> bool:
    """Whether an axis that this gave its size to counts features or positions, not samples."""
    if isinstance(setter, Value):
        return setter.origin in ("parameter", "buffer")
    is_constant = not (setter.operands or draws_random_numbers(setter.op))
    return is_constant or setter.op in ("linear", "embedding")


def _is_reduced(value: Value, record: Record) -> bool:
    while value.step is not None and len((step := record.steps[value.step]).operands) == 1:
        if step.op in REDUCTIONS:
            return True
        value = step.operands[0]
    return False


def _readers(step: Step, record: Record) -> list[Step]:
    """The next steps to read the table of pairs, or anything of its shape that was made from it."""
    tables, readers = set(step.outputs), []
    for later in record.steps[step.index + 1 : step.index + 1 + _HORIZON]:
        if not tables.isdisjoint(later.operands):
            readers.append(later)
            tables.update(x for x in later.outputs if x.shape == step.outputs[0].shape)
    return readers


def _is_error_measure(step: Step, readers: list[Step], flat: Value, record: Record) -> bool:
    """Nobody wants the total squared difference over all pairs.

    The absolute one is an energy distance, unless a `squeeze` shows an attempt to match shapes.
    """
    if step.op != "sub" or not readers or readers[-1].op not in ("mean", "sum"):
        return False
    *terms, total = readers
    if [x.shape for x in total.outputs] != [()] or any(len(set(x.operands)) > 1 for x in terms):
        return False
    if [x.op for x in terms] == ["abs"]:
        return flat.step is not None and record.steps[flat.step].op == "squeeze"
    return [x.op for x in terms] in _SQUARES and (terms[0].op != "mul" or _is_by_itself(terms[0]))


def _is_by_itself(product: Step) -> bool:
    return len(product.args) == 2 and product.args[0] is product.args[1]
