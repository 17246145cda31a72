"""What a test or a script asks of a comparison."""

import copy
import functools
import re

import pytest
import torch
from tqdm.auto import tqdm

import tensorscope as ts
from tensorscope.comparison import of_models
from tests.comparison.models import changed, transposed


def test_assert_close_fails_with_the_report_unless_all_was_checked_and_agrees(x):
    ts.compare(torch.sin, lambda x: x.sin(), x).assert_close()
    for other in (torch.cos, lambda x: (x.sin(), x), lambda x: x.sin().view(7)):
        diff = ts.compare(torch.sin, other, x)
        with pytest.raises(AssertionError) as raised:
            diff.assert_close()
        assert str(raised.value) == repr(diff)


def test_a_comparison_has_no_truth_value(x):
    with pytest.raises(ts.UsageError, match=r"diff\.assert_close\(\)"):
        bool(ts.compare(torch.sin, torch.cos, x))


def test_worst_ranks_by_the_error_that_a_row_adds(net, x):
    diff = ts.compare(
        net, transposed(changed(net, "blocks.0.norm", eps=0.01), "blocks.1.attn.v"), x
    )
    worst = diff.worst(2)
    assert list(worst.module) == ["blocks.1.attn.v", "blocks.0.norm"]
    assert worst.equals(diff.table.loc[worst.index])
    assert ts.compare(net, copy.deepcopy(net), x).worst().empty
    for wrong in (-1, 1.5, True):
        with pytest.raises(ts.UsageError, match="number of rows"):
            diff.worst(wrong)


def test_only_what_is_measured_like_the_tolerance_stands_beside_it():
    x = torch.ones(400)
    spike = torch.zeros(400).index_fill(0, torch.tensor(0), 1)
    text = repr(ts.compare(lambda x: x + 0 * spike, lambda x: x + 1 * spike, x, rtol=0.1))
    needed, tolerance = re.search(r"needs rtol=([\d.]+); the tolerance is (0\.1)", text).groups()
    assert float(needed) > float(tolerance)
    assert "5% of its norm" in text
    assert "0.05" not in text


def test_progress_bars_stay_out_of_a_redirected_log(x, monkeypatch, capsys):
    monkeypatch.setattr(of_models, "tqdm", functools.partial(_at_once, tqdm))
    ts.compare(torch.sin, torch.cos, x)
    assert capsys.readouterr().err == ""


def _at_once(bar, **options):
    return bar(**options | {"delay": 0})
