import copy

import pytest
import torch

import tensorscope as ts
from tests.stepping.models import same


def stops(dbg, **direction):
    found = []
    while not dbg.resume(**direction).done and (
        found[-1:] != [(0, "blocks.0.fc")] or not direction
    ):
        found.append((dbg.position, dbg.module))
    return found


@pytest.mark.parametrize(
    ("pattern", "options", "expected"),
    [
        ("*.norm", {}, [(2, "blocks.0.norm"), (8, "blocks.1.norm"), (14, "blocks.2.norm")]),
        ("*.norm", {"exclude": "*.0.*", "hit": 2}, [(14, "blocks.2.norm")]),
        ("blocks.?", {"on": "entry"}, [(5, "blocks.1"), (11, "blocks.2")]),
        ("blocks.1:*", {}, [(8, "blocks.1"), (9, "blocks.1"), (11, "blocks.1")]),
        (":mul", {}, [(19, ""), (20, "")]),
        ("hidden", {"hit": 3}, [(14, "blocks.2")]),
        ("*:relu_", {"when": lambda t: t.min() < 0}, []),
        ("*:add_", {"when": lambda t: t == 1, "hit": 1}, [(1, "blocks.0.norm")]),
    ],
)
def test_where_a_breakpoint_stops(net, x, pattern, options, expected):
    dbg = ts.load(net).debug(x)
    dbg.break_at(pattern, **options)
    assert stops(dbg) == expected


def test_a_module_shows_its_inputs_at_entry_and_its_output_at_return(net, x):
    dbg = ts.load(net.eval()).debug(x)
    dbg.break_at("blocks.1", on="entry")
    dbg.resume()
    assert dbg.output is None
    same(dbg.inputs[0], net.blocks[0](x))
    with pytest.raises(ts.UsageError, match="no tensor here"):
        dbg.output = x
    same(dbg.next().output, net.blocks[1](dbg.inputs[0]))


@pytest.mark.parametrize("stats", [True, False])
def test_nonfinite_passes_masks_and_stops_where_it_first_appears(stats):
    def model(x):
        weights = ((x + 1).masked_fill(x > 1, -torch.inf) / 2).softmax(0)
        return (weights.log() * 2).sum()

    dbg = ts.load(model, stats=stats).debug(torch.arange(3.0))
    dbg.break_at(when="nonfinite")
    assert dbg.resume().op == "log"


def test_breakpoints_can_be_listed_disabled_and_removed(net, x):
    dbg = ts.load(net).debug(x)
    first, second = dbg.break_at("*.drop"), dbg.break_at("*.norm", hit=2)
    assert dbg.breakpoints == [first, second]
    first.enabled = False
    assert list(map(repr, dbg.breakpoints)) == [
        "Breakpoint 1 at *.drop, disabled",
        "Breakpoint 2 at *.norm, on hit 2",
    ]
    assert dbg.resume().module == "blocks.1.norm"
    assert "[breakpoint 2]" in repr(dbg)
    second.remove()
    first.enabled = True
    assert (dbg.breakpoints, dbg.resume().module) == ([first], "blocks.1.drop")


def test_next_and_out_obey_breakpoints_but_goto_does_not(net, x):
    dbg = ts.load(net).debug(x)
    dbg.break_at("*.drop")
    assert dbg.goto(5).next().module == "blocks.1.drop"
    assert dbg.goto(12).out().out().module == "blocks.2.drop"


def test_resuming_backwards_finds_breakpoints_that_were_set_later(net, x):
    dbg, asked = ts.load(net).debug(x).resume(), []
    dbg.break_at("*.drop", when=lambda t: asked.append(t) or True)
    assert stops(dbg, backwards=True) == [
        (16, "blocks.2.drop"),
        (10, "blocks.1.drop"),
        (4, "blocks.0.drop"),
        (0, "blocks.0.fc"),
    ]
    assert len(stops(dbg)) == len(asked) == 3


def test_a_failing_condition_pauses_there_and_is_not_the_models_error(net, x):
    dbg = ts.load(net).debug(x)
    point = dbg.break_at("*.drop", when=lambda t: t.missing)
    with pytest.raises(ts.HookError, match=r"breakpoint 1 failed at 'blocks\.0\.drop'"):
        dbg.resume()
    assert dbg.module == "blocks.0.drop"
    point.remove()
    assert dbg.resume().trace.error is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pattern": "*.nrom"}, r"Did you mean '\*\.norm'"),
        ({"when": "nan"}, "or 'nonfinite'"),
        ({"hit": 0}, "counts from 1"),
        ({"on": "exit"}, "'return' or 'entry'"),
        ({"pattern": "*:add", "on": "entry"}, "Only a module"),
    ],
)
def test_a_bad_breakpoint_is_refused(net, x, options, message):
    with pytest.raises(ts.UsageError, match=message):
        ts.load(net).debug(x).break_at(**options)


def test_a_condition_that_draws_numbers_leaves_dropout_alone(net, x):
    twin = copy.deepcopy(net)
    torch.manual_seed(1)
    expected = twin(x)
    torch.manual_seed(1)
    dbg = ts.load(net).debug(x)
    dbg.break_at(when=lambda t: torch.rand(1) > 1)
    same(dbg.resume().output, expected)


def test_a_breakpoint_that_matched_nothing_says_so_at_the_end(net, x):
    dbg = ts.load(net).debug(x).goto(18)
    dbg.break_at("*:dropuot")
    dbg.break_at("*:dropout")
    [note] = dbg.resume().trace.notes
    assert note.startswith("Breakpoint 1 matched nothing")
    assert "dropout" in note
