"""The old home of what is now in `reports/comparison.py`."""

from tensorscope.comparison.result import Result
from tensorscope.views.reports.comparison import error_text, size, summary

__all__ = ["error_text", "size", "summary", "verdict"]


def verdict(result: Result) -> str:
    return result.verdict.headline
