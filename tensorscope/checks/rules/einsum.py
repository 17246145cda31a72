"""Einstein summation."""

import re
from collections import Counter
from collections.abc import Sequence
from string import ascii_lowercase, ascii_uppercase
from typing import Any

import torch

from tensorscope.checks.catalog import define
from tensorscope.checks.crashes.non_tensor_args import not_a_tensor
from tensorscope.checks.operands import Operand, Rank, Size
from tensorscope.checks.registry import Violations, rule
from tensorscope.checks.rules.conditions import RANK
from tensorscope.checks.rules.matmul import product_dtypes
from tensorscope.record.notation import counted

EQUATION = define("einsum-equation", "The equation must be well formed, with a term per operand.")
LABEL_SIZE = define("einsum-size", "The axes that share a label must have the same size.")

# A letter, or for an axis under the ellipsis its place from the end of the ellipsis.
Label = str | int
LabelledOperand = tuple[Operand, list[Label]]

_LETTERS = ascii_uppercase + ascii_lowercase
_TERM = re.compile(r"[a-zA-Z ]*(\.\.\.)?[a-zA-Z ]*")


@rule("einsum")
def einsum(equation: Any, *operands: Any) -> Violations:
    if not isinstance(equation, str):
        equation, operands = _from_sublists((equation, *operands))
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = tuple(operands[0])
    inputs, arrow, output = equation.partition("->")
    terms = inputs.split(",")
    if wrong := [*_well_formed(terms, output)] or [*_a_tensor_per_term(terms, operands)]:
        yield from wrong
        return
    if not arrow:
        output = "..." + "".join(letter for letter in _LETTERS if inputs.count(letter) == 1)
    yield from _output_labels(inputs, output)
    pairs = list(zip(operands, terms, strict=True))
    if wrong := [found for x, term in pairs for found in _a_label_per_axis(x, term)]:
        yield from wrong
        return
    labelled = [(x, _labels(x, term)) for x, term in pairs]
    yield from _label_sizes(labelled)
    yield from _contracted_dtypes(labelled, output)


def _from_sublists(arguments: tuple[Any, ...]) -> tuple[str, tuple[Any, ...]]:
    """The equation and operands of the form `einsum(a, [0, 1], b, [1, 2], [0, 2])`."""
    symbols: dict[Any, str] = dict(enumerate(_LETTERS))
    symbols[...] = "..."

    def term(sublist: Any) -> str:
        if not isinstance(sublist, list | tuple):
            return "?"
        return "".join(symbols.get(number, str(number)) for number in sublist)

    output = f"->{term(arguments[-1])}" if len(arguments) % 2 else ""
    return ",".join(map(term, arguments[1::2])) + output, arguments[:-1:2]


def _well_formed(terms: Sequence[str], output: str) -> Violations:
    for term in [*terms, output]:
        if not _TERM.fullmatch(term):
            yield EQUATION(f"The term `{term.strip()}` may hold only letters and one `...`.")


def _a_tensor_per_term(terms: Sequence[str], operands: Sequence[Any]) -> Violations:
    if len(terms) != len(operands):
        yield EQUATION(
            f"`{','.join(terms).strip()}` has {counted(len(terms), 'term')}, "
            f"but the call has {counted(len(operands), 'operand')}."
        )
    for position, x in enumerate(operands):
        if not isinstance(x, Operand):
            yield not_a_tensor(f"operands[{position}]", x)


def _output_labels(inputs: str, output: str) -> Violations:
    for letter, count in Counter(_letters(output)).items():
        if letter not in inputs:
            yield EQUATION(f"The output has the label `{letter}`, which no operand has.")
        if count > 1:
            yield EQUATION(f"The output has the label `{letter}` {count} times.")


def _a_label_per_axis(x: Operand, term: str) -> Violations:
    named, open_ended = len(_letters(term)), "..." in term
    if x.ndim < named or (x.ndim > named and not open_ended):
        yield RANK(
            f"{x.is_shape}, with {counted(x.ndim, 'axis', 'axes')}, "
            f"but its term `{term.strip()}` names {'at least ' * open_ended}{named}.",
            Rank(x, wanted=named),
        )


def _letters(term: str) -> list[str]:
    return [letter for letter in term if letter in _LETTERS]


def _labels(x: Operand, term: str) -> list[Label]:
    before, _, after = map(_letters, term.partition("..."))
    return [*before, *range(len(before) + len(after) - x.ndim, 0), *after]


def _label_sizes(labelled: Sequence[LabelledOperand]) -> Violations:
    """A size of 1 broadcasts between operands, but not along a diagonal within one."""
    known: dict[Label, tuple[Operand, int]] = {}
    clashes: dict[Label, tuple[Operand, int, Operand, int]] = {}
    for x, labels in labelled:
        for axis, label in enumerate(labels):
            if x.shape[axis] != x.shape[labels.index(label)]:
                clashes.setdefault(label, (x, labels.index(label), x, axis))
            elif x.shape[axis] != 1:
                first, first_axis = known.setdefault(label, (x, axis))
                if first.shape[first_axis] != x.shape[axis]:
                    clashes.setdefault(label, (first, first_axis, x, axis))
    for label, (first, first_axis, other, axis) in clashes.items():
        ours, theirs = first.shape[first_axis], other.shape[axis]
        shapes = first.is_shape if first is other else f"{first.is_shape} and {other.is_shape}"
        yield LABEL_SIZE(
            f"{shapes}: `{label if isinstance(label, str) else '...'}` is {ours} on axis "
            f"{first_axis} of {first} but {theirs} on axis {axis} of {other}.",
            Size(first, first_axis, wanted=theirs),
            Size(other, axis, wanted=ours),
        )


def _contracted_dtypes(labelled: Sequence[LabelledOperand], output: str) -> Violations:
    """Operands are combined from left to right. Dtypes promote unless a shared axis is summed."""
    if not all(x.numel for x, _ in labelled):
        return
    spans = [
        {label for label, size in zip(labels, x.shape, strict=True) if size != 1}
        for x, labels in labelled
    ]
    widest = labelled[0][0]
    for turn, (x, _) in enumerate(labelled[1:], start=1):
        shared = (spans[turn] & set().union(*spans[:turn])).difference(*spans[turn + 1 :])
        summed = any((label if isinstance(label, str) else "...") not in output for label in shared)
        if summed and (wrong := [*product_dtypes("einsum", widest, x)]):
            yield from wrong
            return
        if torch.promote_types(widest.dtype, x.dtype) != widest.dtype:
            widest = x
