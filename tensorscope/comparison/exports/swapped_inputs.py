"""Finds inputs that an export reads in each other's place, by handing them over the other way."""

import itertools
from collections.abc import Iterator, Mapping

import torch

from tensorscope.comparison.exports.output_match import Outputs
from tensorscope.comparison.exports.sides import RefusedInputError, Sides
from tensorscope.record.notation import listed

_MAX_RUNS = 12


def swapped_inputs(sides: Sides, expected: Outputs) -> str:
    """Sentences that say which, if the export then gives the `expected` outputs. Else ""."""
    tensors = sides.inputs.tensors
    for taken in itertools.islice(_exchanges(tensors), _MAX_RUNS):
        try:
            outputs = sides.export.run(
                sides.inputs.replaced({x: tensors[y] for x, y in taken.items()})
            )
        except RefusedInputError:
            continue
        if outputs is not None and sides.match.agree(expected, outputs):
            reads = listed(f"`{x}` where the {sides.role} reads `{y}`" for x, y in taken.items())
            return (
                f"The export's inputs are swapped: it reads {reads}. With them exchanged, the "
                "outputs agree. An exporter takes its example inputs, and gives out `input_names`, "
                "in the order of the model's parameters."
            )
    return ""


def may_be_swapped(tensors: Mapping[str, torch.Tensor]) -> bool:
    return next(_exchanges(tensors), None) is not None


def _exchanges(tensors: Mapping[str, torch.Tensor]) -> Iterator[dict[str, str]]:
    """For some inputs, the one whose tensor each gets: two at a time, then three."""
    for count in (2, 3):
        for names in itertools.combinations(tensors, count):
            pairs = list(itertools.combinations((tensors[x] for x in names), 2))
            if all(_may_be_mistaken(*x) for x in pairs):
                for shift in range(1, count):
                    yield dict(zip(names, names[shift:] + names[:shift], strict=True))


def _may_be_mistaken(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.ndim == other.ndim and not (one.shape == other.shape and bool((one == other).all()))
