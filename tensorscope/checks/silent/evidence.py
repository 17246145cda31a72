"""The silent bugs that the record alone does not show."""

from dataclasses import dataclass, field

import torch

from tensorscope.checks.guard import guarded
from tensorscope.checks.silent.gradient_cuts import cut_findings
from tensorscope.checks.silent.graph_tracker import GraphTracker
from tensorscope.checks.silent.norm_statistics import NormReader, norm_findings
from tensorscope.checks.silent.zero_gradients import zero_gradient_findings
from tensorscope.record.findings import Finding
from tensorscope.record.gradients import Gradients
from tensorscope.record.steps import Record


@dataclass
class Evidence:
    """The observers of one run. One that begins without gradients has no graph to follow."""

    graph: GraphTracker = field(default_factory=lambda: GraphTracker(torch.is_grad_enabled()))
    norms: NormReader = field(default_factory=NormReader)
    _latest: tuple[Gradients | None, list[Finding]] | None = None

    def findings(self, record: Record, gradients: Gradients | None) -> list[Finding]:
        """Those of the finished run, and of its backward pass if it has had one."""
        if self._latest is not None and self._latest[0] is gradients:
            return self._latest[1]
        found: list[Finding] = []
        with guarded(record, "The check of norms"):
            found += norm_findings(self.norms.readings, record)
        with guarded(record, "The check for a cut graph"):
            found += cut_findings(self.graph, record, gradients) if record.complete else ()
        with guarded(record, "The check for zero gradients"):
            found += zero_gradient_findings(record, gradients, self.graph.cuts) if gradients else ()
        self._latest = gradients, found
        return found
