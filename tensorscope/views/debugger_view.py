"""The old home of what is now in `reports/debugger.py`."""

from typing import Any

from tensorscope.views.reports.debugger import (
    debugger_report,
    excerpt_of,
    position_of,
    reasons_of,
    source_text,
    tensors_of,
)

__all__ = ["excerpt_of", "position_of", "reasons_of", "source_text", "tensors_of"]


def debugger_text(session: Any, frame: Any, findings: Any) -> str:
    return debugger_report(session, frame).text()


def debugger_html(session: Any, frame: Any, findings: Any) -> str:
    return debugger_report(session, frame).html()
