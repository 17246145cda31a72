"""Checks the outputs that onnxruntime gives with its fusions on, which no intermediate shows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from tensorscope.comparison.matching.pairing import Pairing
from tensorscope.comparison.metrics.distance import measure
from tensorscope.comparison.outline import Activation, Crash
from tensorscope.comparison.result import Row
from tensorscope.comparison.row_builder import crash_row, measured
from tensorscope.comparison.statuses import INHERITED, NEW, OK

Outputs = Mapping[str, torch.Tensor] | Crash | None  # None for a side that is no ONNX file


def optimised_rows(
    pairing: Pairing,
    optimised: Sequence[Outputs],
    plain: Mapping[Activation, torch.Tensor],
) -> list[Row]:
    """`plain` has both sides' outputs from the runs that were compared node by node."""
    values: dict[Activation, torch.Tensor] = {}
    for (side, run), outputs in zip(pairing.sides.items(), optimised, strict=True):
        if isinstance(outputs, Crash):
            return [crash_row(side, outputs, pairing)]
        if outputs is not None:
            values |= {x: outputs[key] for key, x in run.root.outputs.items() if key in outputs}
    labels = {x: label for label, x in pairing.reference.root.outputs.items()}
    rows = []
    for pair in pairing.returns.get(pairing.reference.root, ()) if values else ():
        activations = pair.reference, pair.candidate
        tolerance = pairing.tolerances.between(*activations)
        ours, theirs = (values.get(x, plain[x]) for x in activations)
        distance = pair.measure(ours, theirs, tolerance)
        own = (measure(plain[x], values[x], tolerance) for x in activations if x in values)
        added = max(own, key=lambda x: x.rel_error)
        is_new = distance.fails and pairing.tolerances.exceeds_drift(added)
        row = Row(
            "",
            f"optimised output{labels[pair.reference] if len(labels) > 1 else ''}",
            NEW if is_new else INHERITED if distance.fails else OK,
            new_error=added.rel_error,
            reference_nonfinite=int((~ours.isfinite()).sum()),
            candidate_nonfinite=int((~theirs.isfinite()).sum()),
            candidate=pair.candidate.name,
            shape=pair.reference.shape,
        )
        cause = "onnxruntime's graph optimisations change this output." if is_new else ""
        rows.append(replace(measured(row, distance), cause=cause))
    return rows
