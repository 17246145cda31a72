"""Small models written in a line, for tables of cases."""

import torch
from torch import nn

from tensorscope.api.trace import run_of


class Net(nn.Module):
    """`body(self, *args)` is the forward pass. A plain tensor among the members is a buffer."""

    def __init__(self, body, **members):
        super().__init__()
        self.body = body
        for name, member in members.items():
            if type(member) is torch.Tensor:
                self.register_buffer(name, member)
            else:
                setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.body(self, *args, **kwargs)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def with_element(tensor, index, number):
    tensor.data[index] = number
    return tensor


def verdicts(trace):
    """Each finding as "check op", with its origin if it has one."""
    assert not gaps(trace, "crashed")
    return [f"{x.check} {x.op} {x.origin}".strip() for x in trace.findings.itertuples()]


def gaps(trace, *kinds):
    """The texts of what was not checked, of these kinds or of all."""
    run = run_of(trace)
    run.findings()
    return [gap.text for gap in run.record.gaps if not kinds or gap.kind in kinds]
