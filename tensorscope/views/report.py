"""The old home of what is now in `reports/`."""

from collections.abc import Sequence

from tensorscope.record.findings import Finding
from tensorscope.views.reports.findings import FindingList
from tensorscope.views.reports.parts import PlainText

Report = PlainText


def findings_text(findings: Sequence[Finding]) -> list[str]:
    return [FindingList(findings).text()] * bool(findings)
