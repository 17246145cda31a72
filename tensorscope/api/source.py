"""Reading the source that ran."""

import pandas as pd

from tensorscope.inspection.source.listing import Listing
from tensorscope.views.reports.source import source_report
from tensorscope.views.tables.typed_frame import table

_COLUMNS = {"file": str, "line": int, "code": str, "result": str, "step": "Int64", "marks": str}


class SourceView:
    """The source that ran, each line with the shape and dtype of its result.

    `trace.source` makes one. A notebook shows it as HTML, and `print` as text.

    >>> print(trace.source())
    """

    def __init__(self, name: str, listing: Listing) -> None:
        self._name, self._listing = name, listing

    @property
    def lines(self) -> pd.DataFrame:
        """A row per line that has a `result` or `marks`. `step` made its last result."""
        rows = (
            (file.name, x.number, x.text.strip(), x.shapes or x.note, x.step, ", ".join(labels))
            for file in self._listing.files
            for x in file.in_order()
            if (labels := [mark.label for mark in x.marks]) or x.shapes or x.note
        )
        return table(rows, _COLUMNS, None)

    def __repr__(self) -> str:
        return source_report(self._name, self._listing).text()

    def _repr_html_(self) -> str:
        return source_report(self._name, self._listing).html()
