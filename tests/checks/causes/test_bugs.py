"""Small models with the bugs that people report. The answers are model-labelled."""

import pandas as pd
import pytest
import torch
from torch import nn, ones

import tensorscope as ts
from tensorscope.checks.crashes.common_errors import common_refusal
from tensorscope.checks.operands import Operand
from tensorscope.tracing.dataflow import describe
from tests.checks.causes import layer_bugs, layout_bugs, shape_bugs, value_bugs
from tests.checks.causes.bug import Bug, verdict

BUGS = {
    name: x
    for family in (layer_bugs, layout_bugs, shape_bugs, value_bugs)
    for name, x in vars(family).items()
    if isinstance(x, Bug)
}


@pytest.mark.parametrize("name", BUGS)
def test_the_cause_is_named(name):
    bug = BUGS[name]
    trace = bug.trace()
    found, chain = trace.findings.iloc[0], trace.lineage(0)
    assert verdict(trace) == bug.verdict
    assert found.check != "unexplained"
    assert (found.file, found.line) == (bug.forward.__code__.co_filename, bug.line)
    assert chain.empty == (not found.cause)
    assert chain.step.dropna().is_monotonic_increasing
    if pd.notna(found.cause_step):
        assert chain.step.iloc[0] == found.cause_step
    assert "Note:" not in trace.report() or "meta" in trace.report()


@pytest.mark.parametrize("name", BUGS)
def test_the_cause_needs_no_statistics(name):
    assert verdict(BUGS[name].trace(stats=False)) == BUGS[name].verdict


@pytest.mark.parametrize(
    ("name", "column", "text"),
    [
        ("stray_transpose", "cause", "The 10 became the last axis at `transpose(1, 2)`"),
        ("deep_unet", "cause", "5 / 2 was rounded down to 2"),
        ("deep_unet", "hint", "Heights divisible by 8"),
        ("position_table_too_short", "cause", "asked for 20 but quietly got 16"),
        ("positions_past_the_table", "cause", "The 8 was made at `arange(12)`"),
        ("label_minus_one", "cause", "The -1 came unchanged from the input `labels`"),
        ("missing_unsqueeze", "cause", "the input `mask`"),
        ("missing_unsqueeze", "hint", "`[..., None]`"),
        ("masked_mean_without_keepdim", "hint", "`keepdim=True`"),
        ("pooled_over_features", "hint", "in_features should be 7"),
        ("wrong_norm_features", "hint", "`num_features` should be 6"),
        ("channels_last", "hint", "channels-last"),
        ("no_flatten_after_pooling", "hint", "`flatten(1)`"),
        ("mask_sized_by_the_batch", "details", "`future` is (3, 3)"),
        ("attribute_is_none", "details", "`net.bias` is None"),
        ("missing_return", "details", "`net.block(x)` is None"),
        ("missing_return", "cause", "`block`, which ran just before, returned no tensor"),
        ("model_output_in_the_loss", "hint", "'hidden'"),
        ("squeeze_of_two_layers", "cause", "(2, 3, 6) quietly kept all its axes at `squeeze(0)`"),
        ("logits_are_sampled", "cause", "The -1 was computed at `sub` ("),
        ("strided_slice_rounds_up", "cause", "9 / 2 was rounded up to 5"),
        ("label_map_with_a_channel", "cause", "the input `labels`"),
        ("max_returns_a_pair", "details", "`x.max(1)` is a tuple of 2 items"),
    ],
)
def test_wording(name, column, text):
    assert text in BUGS[name].trace().findings[column][0]


def test_the_chain_runs_from_the_cause_to_the_clash():
    chain = BUGS["stray_transpose"].trace().lineage(0)
    assert list(chain.op) == ["transpose", "gelu", "add", "matmul"]
    assert list(chain.axis) == [2, 2, 2, 2]


def test_two_clashing_axes_of_one_broadcast_are_one_row():
    assert len(BUGS["residual_round_a_stride"].trace().findings) == 1


def test_one_op_that_breaks_three_rules_gives_three_rows():
    trace = ts.trace(torch.bmm, torch.ones(2, 3, 4), torch.ones(5, 6, 7).double())
    assert set(trace.findings.check) == {"matmul-inner-size", "matmul-batch-size", "dtype-mismatch"}
    assert list(trace.findings.step) == [0, 0, 0]


def test_a_literal_none_is_not_called_by_torchs_name_for_it():
    details = ts.trace(lambda a: a + None, torch.ones(2)).findings.details[0]
    assert "other" not in details


def test_an_input_called_input_is_not_named_twice():
    cause = ts.trace(nn.Linear(3, 2), torch.ones(4)).findings.cause[0]
    assert cause == "The 4 came unchanged from the input."


def test_a_composites_own_clash_is_not_pinned_on_its_operands():
    operands = [Operand(name, describe(x), x) for name, x in {"a": ones(3), "b": ones(4)}.items()]
    message = "The size of tensor a ({}) must match the size of tensor b (3) at dimension 0"
    assert len(common_refusal(RuntimeError(message.format(4)), operands)) == 1
    assert common_refusal(RuntimeError(message.format(9)), operands) == []


def test_an_op_that_refuses_a_nan_names_its_origin():
    trace = ts.trace(lambda x: torch.multinomial((x.sqrt() + 1).softmax(-1), 1), -ones(2, 3))
    assert verdict(trace) == "multinomial <- sqrt"
    assert list(trace.lineage(0).op) == ["sqrt", "add", "softmax"]


def test_a_window_that_does_not_fit_gets_no_hint_about_rounding():
    assert "divisible" not in BUGS["pooled_once_too_often"].trace().findings.hint[0]


def test_a_tuple_inside_a_sequential():
    model = nn.Sequential(nn.LSTM(4, 6), nn.Linear(6, 2))
    assert verdict(ts.trace(model, torch.randn(5, 3, 4))) == "linear in 1 <- lstm"


def test_an_error_that_no_rule_knows_is_still_located():
    def refuse(x):
        raise ValueError("not today")

    found = ts.trace(refuse, torch.ones(2)).findings.iloc[0]
    assert (found.check, found.file) == ("unexplained", __file__)
    assert "not today" in found.details


def test_an_exported_program(tmp_path):
    model, x = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 2)), torch.tensor([[1, 2]])
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "model.pt2")
    trace = ts.load(tmp_path / "model.pt2", trust=True).run(x + 8)
    found = trace.findings.iloc[0]
    assert (found.check, found.op, found.origin) == ("index-range", "embedding", "input")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_model():
    model = torch.jit.script(nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(5, 2)))
    found = ts.trace(model, torch.ones(3, 4)).findings.iloc[0]
    assert found.file == __file__
    assert "6" in found.details
    assert "5" in found.details
