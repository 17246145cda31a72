"""An extracted function as HTML."""

from collections.abc import Mapping, Sequence

from tensorscope.extraction.signature import Signature
from tensorscope.record.notation import dtype_text, shape_text
from tensorscope.views.markup import grid, heading, page, tag

_MAX_LINES = 400


def function_html(
    signature: Signature, facts: Sequence[str], attributes: Mapping[str, object], source: str
) -> str:
    ports = [("input", x) for x in signature.inputs] + [("output", x) for x in signature.outputs]
    rows = (
        tag(
            "tr",
            tag("td.muted", role),
            *(tag("td", x) for x in (port.name, shape_text(port.shape), dtype_text(port.dtype))),
        )
        for role, port in ports
    )
    settings = (tag("tr", tag("td", key), tag("td", repr(x))) for key, x in attributes.items())
    lines = source.splitlines()
    if len(lines) > _MAX_LINES:
        lines[_MAX_LINES:] = ["# The rest is in .source."]
    return page(
        heading(signature.name, *facts),
        tag("div.scroll.tall.snug", grid("rows", ["", "name", "shape", "dtype"], rows)),
        tag(
            "details",
            tag("summary", "Attributes"),
            tag("div.scroll.tall.snug", grid("rows", ["name", "value"], settings)),
        ),
        tag(
            "details",
            tag("summary", "Source"),
            tag("pre.source.mono", "\n".join(lines), style="margin:0;white-space:pre", tabindex=0),
        ),
    )
