"""The same layers, put together in another way by their parent."""

import copy

import pytest
import torch
from torch import nn

import tensorscope as ts


class Parent(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.c = (nn.Linear(8, 8) for _ in range(3))
        self.wiring = wiring

    def forward(self, x):
        return self.wiring(self, x)


def compared(ours, theirs, x):
    return ts.compare(*(nn.Sequential(Parent(each)).eval() for each in (ours, theirs)), x)


FAULTS = {
    "results": (
        lambda m, x: (m.a(x), m.b(x)),
        lambda m, x: (m.b(x), m.a(x)),
        "`linear` in `0.a` here, and the candidate the result of `linear` in `0.b`",
    ),
    "order": (lambda m, x: m.b(m.a(x)), lambda m, x: m.a(m.b(x)), "has an input here"),
    "operands": (lambda m, x: m.a(x) - m.b(x), lambda m, x: m.b(x) - m.a(x), "swaps the operands"),
    "last op": (lambda m, x: m.a(x), lambda m, x: m.a(x) + x, "the candidate `add`"),
}


@pytest.mark.parametrize(("ours", "theirs", "cause"), FAULTS.values(), ids=FAULTS)
def test_the_parent_is_blamed_and_not_its_layers(ours, theirs, cause, x):
    first = compared(ours, theirs, x).first
    assert first.module == "0"
    assert cause in first.cause


def test_a_layer_that_is_left_out_has_no_other_weights(x):
    diff = compared(lambda m, x: m.c(m.b(m.a(x))), lambda m, x: m.c(m.a(x)), x)
    assert (diff.first.module, diff.notes) == ("0.b", [])
    assert "the candidate nothing" in diff.first.cause


def test_a_weight_that_has_come_untied_is_named(x):
    untied = Parent(lambda m, x: m.b(m.a(x))).eval()
    tied = copy.deepcopy(untied)
    tied.b.weight = tied.a.weight
    for sides in ((tied, untied), (untied, tied)):
        first = ts.compare(*sides, x).first
        assert first.module == "b"
        assert "weight` differs" in first.cause


def test_a_missing_output_is_not_called_agreement(x):
    diff = compared(lambda m, x: (m.a(x), m.b(x)), lambda m, x: (m.a(x),), x)
    assert (diff.first, diff.notes) == (None, [])
    assert "no difference was found, but 1 output was not compared" in repr(diff)


def test_a_python_number_is_an_output(x):
    first = compared(lambda m, x: (m.a(x), 3), lambda m, x: (m.a(x), 4), x).first
    assert (first.op, first.cause) == ("output", "It is 3 in the reference and 4 in the candidate.")


def test_nan_on_both_sides_is_noted(x):
    diff = compared(lambda m, x: m.a(x), lambda m, x: m.b(x), x * torch.nan)
    assert any("Both sides give NaN" in note for note in diff.notes)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_weights_pair_by_name(x):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).eval()
    other = copy.deepcopy(model)
    other[2].bias.data += 1
    assert ts.compare(model, torch.jit.script(other), x).first.cause.startswith("`2.bias` differs")
