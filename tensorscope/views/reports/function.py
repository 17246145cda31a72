"""The report of an extracted function."""

from collections.abc import Mapping, Sequence

from tensorscope.extraction.signature import Signature
from tensorscope.record.notation import dtype_text, shape_text
from tensorscope.views.reports.parts import Foldout, Heading, Report, SourceLines
from tensorscope.views.reports.table import Table, TableCell, TableRow

_MAX_LINES = 400


def function_report(
    signature: Signature, facts: Sequence[str], attributes: Mapping[str, object], source: str
) -> Report:
    ports = [
        TableRow(TableCell(side, "muted"), x.name, shape_text(x.shape), dtype_text(x.dtype))
        for side, several in (("input", signature.inputs), ("output", signature.outputs))
        for x in several
    ]
    settings = [TableRow(key, repr(value)) for key, value in attributes.items()]
    lines = source.splitlines()
    if len(lines) > _MAX_LINES:
        lines[_MAX_LINES:] = ["# The rest is in .source."]
    return Report(
        Heading(signature.name, facts),
        Table(["", "name", "shape", "dtype"], ports),
        Foldout("Attributes", Table(["name", "value"], settings)) if settings else None,
        Foldout("Source", SourceLines(lines)),
    )
