"""The old home of what is now in `reports/function.py`."""

from typing import Any

from tensorscope.views.reports.function import function_report


def function_html(*arguments: Any) -> str:
    return function_report(*arguments).html()
