"""A profile as a flame graph has it: each module under its caller, and its ops under it."""

from __future__ import annotations

from dataclasses import dataclass, field

from tensorscope.profiling.result import Cost, Measurements
from tensorscope.profiling.totals import add
from tensorscope.record.steps import NOWHERE, ModuleCall, Site
from tensorscope.tracing.source import line_label


@dataclass(eq=False)
class Branch:
    """All the calls that one caller makes of a module, or all of one op on one of its lines.

    Attributes:
        label: Short, for beside its parent's.
        kind: A module's class. It is empty for an op, and for Python that runs none.
    """

    name: str
    label: str
    kind: str = ""
    parent: Branch | None = None
    depth: int = 0
    count: int = 0
    site: Site = NOWHERE
    total: Cost = field(default_factory=Cost)
    children: dict[object, Branch] = field(default_factory=dict)

    def child(self, key: object, name: str, label: str, kind: str = "") -> Branch:
        if key not in self.children:
            self.children[key] = Branch(name, label, kind, self, self.depth + 1)
        self.children[key].count += 1
        return self.children[key]


def cost_tree(found: Measurements) -> Branch:
    root = Branch(found.name, found.name, "model")
    branches: dict[ModuleCall | None, Branch] = {}
    for cost in found.costs:
        if cost is found.outside and not (cost.backward_seconds or cost.bytes_at_peak):
            continue
        owner = branches.get(cost.call) or _branch_of(cost.call, root, branches)
        op, site = found.op_of(cost), cost.site
        leaf = owner.child((op, site.file, site.line), f"{op} {line_label(site)}".rstrip(), op)
        leaf.site = site
        branch: Branch | None = leaf
        while branch is not None:
            add(branch.total, cost)
            branch = branch.parent
    return root


def _branch_of(
    innermost: ModuleCall | None, root: Branch, branches: dict[ModuleCall | None, Branch]
) -> Branch:
    branch = root
    for call in innermost.stack() if innermost else ():
        if call not in branches and call.path:
            label = call.path if branch is root else call.path.removeprefix(f"{branch.name}.")
            branches[call] = branch.child(call.path, call.path, label, call.kind)
        branch = branches.setdefault(call, branch)
    return branch
