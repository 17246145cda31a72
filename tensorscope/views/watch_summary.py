"""The old home of what is now in `reports/watch.py`."""

from tensorscope.views.reports.watch import WatchSummary, watch_report
from tensorscope.views.tables.watch_tables import history_table

__all__ = ["history_table"]
Summary = WatchSummary


def watch_text(watch: Summary) -> str:
    return watch_report(watch).text()


def watch_html(watch: Summary) -> str:
    return watch_report(watch).html()
