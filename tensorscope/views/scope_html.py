"""The old home of what is now in `reports/scope.py`."""

from tensorscope.views.reports.scope import hook_summary, scope_facts

__all__ = ["hook_summary", "scope_facts"]
