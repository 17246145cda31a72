"""The report of an extracted function."""

from collections.abc import Mapping, Sequence

from tensorscope.extraction.signature import Signature
from tensorscope.record.notation import dtype_text, shape_text
from tensorscope.views.reports.parts import Table, cell, foldout, heading, row
from tensorscope.views.reports.tree import Element, Report

_MAX_LINES = 400


def function_report(
    signature: Signature, facts: Sequence[str], attributes: Mapping[str, object], source: str
) -> Report:
    ports = [
        row(cell(side, "muted"), x.name, shape_text(x.shape), dtype_text(x.dtype))
        for side, several in (("input", signature.inputs), ("output", signature.outputs))
        for x in several
    ]
    settings = [row(key, repr(value)) for key, value in attributes.items()]
    lines = source.splitlines()
    if len(lines) > _MAX_LINES:
        lines[_MAX_LINES:] = ["# The rest is in .source."]
    return Report(
        heading(signature.name, signature.name, *facts),
        Table(["", "name", "shape", "dtype"], ports),
        foldout("Attributes", Table(["name", "value"], settings)) if settings else None,
        foldout("Source", Element("pre.source.mono", "\n".join(lines), tabindex=0)),
    )
