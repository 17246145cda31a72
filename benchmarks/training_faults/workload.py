"""What a workload is: a training script, and the faults that can be planted in it.

A script reads as it would in a user's project, but for its `if fault == "name"` branches. The
lines that a finding may blame end in the comment `# fault: name`. Where the fault is a line left
out, those are the lines that it belongs beside.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

Script = tuple[nn.Module, Callable[[], None]]  # the model, and the function that trains it


@dataclass(frozen=True)
class Fault:
    name: str
    code: str
    module: str | None = None  # part of the name that a finding should give, if it has a place


@dataclass(frozen=True)
class Workload:
    build: Callable[[str | None], Script]  # takes a fault's name, or None for the healthy script
    faults: tuple[Fault, ...]
