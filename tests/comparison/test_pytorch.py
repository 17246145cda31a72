"""One PyTorch model against another with the same modules."""

import copy
import functools
import math
import pickle
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorscope as ts
from tensorscope.jupyter.current import current
from tests.comparison.models import RMSNorm, blamed, changed, convnet, transposed
from tests.zoo import unseen_counter

FAULTS = {
    "epsilon": (
        lambda m: changed(m, "blocks.1.norm", eps=0.1),
        "blocks.1.norm",
        "layer_norm",
        "eps=0.1",
    ),
    "transpose": (
        lambda m: transposed(m, "blocks.0.attn.k"),
        "blocks.0.attn.k",
        "linear",
        "transposed",
    ),
    "activation": (
        lambda m: changed(m, "blocks.0", act=nn.ReLU()),
        "blocks.0.act",
        "gelu",
        "`relu`",
    ),
    "left out": (
        lambda m: changed(m, "blocks.0", act=nn.Identity()),
        "blocks.0.act",
        "gelu",
        "nothing",
    ),
    "own code": (
        lambda m: changed(m, "blocks.1.attn", scale=1.0),
        "blocks.1.attn",
        "mul",
        "other=1",
    ),
    "train mode": (
        lambda m: changed(m, "blocks.1.drop", training=True),
        "blocks.1.drop",
        "dropout",
        "train mode",
    ),
}


@pytest.mark.parametrize(("plant", "module", "op", "cause"), FAULTS.values(), ids=FAULTS)
def test_only_the_faulty_place_adds_error(net, x, plant, module, op, cause):
    diff = ts.compare(net, plant(net), x)
    assert (diff.first.module, diff.first.op, diff.first["module"]) == (module, op, module)
    assert cause in diff.first.cause
    assert blamed(diff) == [module]
    table = diff.table
    before = table[: table.index[table.status == "new"][0]]
    assert set(before.status) == {"ok"}
    assert table.iloc[-1][["op", "status"]].tolist() == ["output", "inherited"]


def test_a_module_that_passes_a_tensor_through_is_not_blamed_for_it(x):
    model = nn.Sequential(nn.Sequential(nn.Linear(8, 8), nn.ReLU()), nn.Identity(), nn.Tanh())
    assert blamed(ts.compare(model, changed(model, "0", **{"1": nn.Mish()}), x)) == ["0.1"]
    assert blamed(ts.compare(model, changed(model, "", **{"1": nn.Mish()}), x)) == ["1"]
    assert list(ts.compare(model, model, x).table.module) == ["0.0", "0.1", "0", "1", "2", ""]


def test_two_faults_are_both_new(net, x):
    twice = transposed(changed(net, "blocks.0.norm", eps=0.1), "blocks.1.attn.v")
    assert blamed(ts.compare(net, twice, x)) == ["blocks.0.norm", "blocks.1.attn.v"]


def test_an_equal_pair_has_a_row_for_each_module_and_no_error(net, x):
    diff = ts.compare(net, copy.deepcopy(net), x)
    assert (diff.first, diff.notes, diff.error, len(diff.unpaired)) == (None, [], None, 0)
    assert set(diff.table.module) == {name for name, _ in net.named_modules()} - {"blocks"}
    assert diff.table.abs_error.max() == 0
    assert diff.table.step.is_monotonic_increasing
    assert current.comparison is diff


def test_the_numbers_are_those_of_the_tensors(net, x):
    other = changed(net, "blocks.0.norm", eps=0.1)
    ours, theirs = net(x).detach().double(), other(x).detach().double()
    row = ts.compare(net, other, x).table.iloc[-1]
    assert row.abs_error == pytest.approx((ours - theirs).abs().max().item())
    assert row.rel_error == pytest.approx(((ours - theirs).norm() / ours.norm()).item())
    assert row.cosine == pytest.approx(
        F.cosine_similarity(ours.flatten(), theirs.flatten(), 0).item()
    )


def test_the_passing_tolerance_is_the_least_that_passes(net, x):
    other = changed(net, "blocks.0.norm", eps=0.01)
    least = ts.compare(net, other, x).table.passing_rtol.max()
    assert set(ts.compare(net, other, x, rtol=least).table.status) == {"ok"}
    assert set(ts.compare(net, other, x, rtol=least * 0.99).table.status) != {"ok"}
    assert ts.compare(net, other, x, atol=10).first is None


def test_a_fault_that_is_tiny_at_its_op_is_found_by_its_module():
    x = torch.randn(4, 8) * torch.tensor([[1e3], [1], [1], [1e-3]])
    model = nn.Sequential(RMSNorm(8), nn.Linear(8, 8))
    first = ts.compare(model, changed(model, "0", eps=1e-5), x).first
    assert first.module == "0"
    assert "1e-05" in first.cause


def test_functions_are_compared_op_by_op(x):
    def function(x, act=torch.relu):
        return act(x * 2 + 1).sum(-1).exp()

    first = ts.compare(function, functools.partial(function, act=torch.tanh), x).first
    assert (first.module, first.op, first.step) == ("", "relu", 2)
    assert (first.file, first.line) == (__file__, function.__code__.co_firstlineno + 1)


def test_a_wrong_rearrangement_is_found():
    first = ts.compare(lambda x: x.T.exp(), lambda x: x.view(3, 3).exp(), torch.randn(3, 3)).first
    assert "`T`" in first.cause


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_rounding_is_no_fault_but_a_fault_still_shows(net, x, dtype):
    assert ts.compare(net, ts.load(net, dtype=dtype), x).first is None
    assert ts.compare(ts.load(net, dtype=dtype), net, x).first is None
    faulty = ts.load(transposed(net, "blocks.1.attn.v"), dtype=dtype)
    diff = ts.compare(net, faulty, x)
    assert blamed(diff) == ["blocks.1.attn.v"]
    assert diff.notes == ["The weights differ, in 1 tensor: `blocks.1.attn.v.weight`."]


def test_autocast_is_rounding_and_a_stray_cast_is_not(net, x):
    assert ts.compare(net, torch.autocast("cpu", torch.bfloat16)(lambda x: net(x)), x).first is None
    lossy = copy.deepcopy(net)
    lossy.blocks[1].act.register_forward_hook(lambda module, args, y: y.bfloat16().float())
    assert ts.compare(net, lossy, x).first.module == "blocks.1.act"


def test_an_overflow_is_named(net, x):
    net.blocks[1].up.weight.data *= 1e5
    first = ts.compare(net, ts.load(net, dtype="float16"), x).first
    assert (first.module, first.reference_nonfinite) == ("blocks.1.up", 0)
    assert first.candidate_nonfinite > 0
    assert "overflows float16" in first.cause


def test_cancellation_in_half_precision_is_named():
    def variance(x):
        return (x * x).mean(-1) - x.mean(-1) ** 2

    first = ts.compare(variance, ts.load(variance, dtype="float16"), torch.randn(8, 64) + 100).first
    assert first.op == "sub"


def test_noise_near_zero_is_no_mismatch(x):
    def ours(x):
        return F.layer_norm(x, [8]).mean(-1)

    def theirs(x):
        return ((x - x.mean(-1, True)) / (x.var(-1, False, True) + 1e-5).sqrt()).mean(-1)

    assert not torch.allclose(ours(x), theirs(x), atol=0, rtol=0.1)
    assert ts.compare(ours, theirs, x).first is None


def test_a_difference_that_only_grows_is_not_passed_over():
    def function(x, nudge=0.0):
        x = x + nudge
        for _ in range(30):
            x = 3.9 * x * (1 - x)
        return x

    model = nn.Sequential(nn.Linear(4, 4), nn.Sigmoid())
    other = changed(model, "0", bias=nn.Parameter(model[0].bias + 1e-6))
    diff = ts.compare(lambda x: function(model(x)), lambda x: function(other(x)), torch.randn(9, 4))
    assert "grow" in diff.first.cause


def test_nan_in_the_same_places_agrees_and_elsewhere_does_not():
    x = torch.tensor([1.0, -1.0, math.inf])
    assert ts.compare(torch.log, lambda x: x.log(), x).first is None
    first = ts.compare(lambda x: x.abs().log(), lambda x: x.log(), x).first
    assert (first.abs_error, first.reference_nonfinite, first.candidate_nonfinite) == (
        math.inf,
        1,
        2,
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.argmax(-1),
        lambda x: x > 0,
        lambda x: torch.fft.fft(x),
        lambda x: x.relu().to_sparse(),
        lambda x: x.sum().item(),
        lambda x: int(x.numpy().argmax()),
        lambda x: x.numpy(),
        lambda x: {"a": (x[:0], x[0, 0, 0].expand(3, 3))},
    ],
)
def test_outputs_of_any_kind(make, x):
    assert ts.compare(make, make, x).first is None
    assert ts.compare(make, lambda x: make(-x), x).first is not None


def test_outputs_that_swap_places_or_change_shape(x):
    assert ts.compare(lambda x: (x.sin(), x.cos()), lambda x: (x.cos(), x.sin()), x).first
    assert "(2, 40)" in ts.compare(lambda x: x.sin(), lambda x: x.sin().flatten(1), x).first.cause
    diff = ts.compare(lambda x: {"a": x.sin(), "b": x[0]}, lambda x: {"a": x.sin()}, x)
    assert diff.first is None
    assert list(diff.unpaired.module) == ["output['b']"]


def test_uninitialised_memory_and_first_calls_raise_no_alarm(x):
    @functools.cache
    def table():
        return torch.arange(8).sin()

    def function(x):
        out = torch.empty(2, 5, 8)
        out[0] = x[0] * table()
        out[1].copy_(x[1])
        return out + 1

    assert ts.compare(function, function, x).first is None


def test_a_model_that_runs_other_ops_each_time_is_refused(x):
    count = unseen_counter()

    def function(x):
        for _ in range(count() + 1):
            x = x.sin()
        return x.cos()

    with pytest.raises(ts.ReplayError, match="candidate is not deterministic"):
        ts.compare(torch.cos, function, x)


def test_a_model_that_differentiates_in_its_forward(x):
    def force(x, power=2):
        return torch.autograd.grad(x.requires_grad_().pow(power).sum(), x)[0]

    assert ts.compare(force, force, x).first is None
    assert ts.compare(force, functools.partial(force, power=4), x).first.op == "pow"


def test_torchs_fused_encoder_is_seen_inside(x):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    kwargs = {"src_key_padding_mask": torch.tensor([[False] * 5, [False] * 3 + [True] * 2])}
    diff = ts.compare(model, changed(model, "layers.1.norm1", eps=0.1), x, kwargs=kwargs)
    assert blamed(diff) == ["layers.1.norm1"]
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: lambda x: model(x.mul_(2))])
def test_nothing_is_changed(wrap):
    model = nn.Sequential(convnet(), nn.Dropout()).train()
    other, x = transposed(model, "0.3"), torch.randn(2, 3, 6, 6)

    def state():
        tensors = [
            x,
            torch.get_rng_state(),
            *model.state_dict().values(),
            *other.state_dict().values(),
        ]
        modes = [module.training for module in (*model.modules(), *other.modules())]
        return [y.tolist() for y in tensors], modes, random.getstate(), np.random.get_state()[2]

    before = state()
    diff = ts.compare(wrap(model), wrap(other), x)
    assert [name.removeprefix("model.") for name in blamed(diff)] == ["0.3"]
    assert "reference is in train mode" in diff.notes[0]
    assert state() == before
    pickle.dumps(model)


def test_a_view_of_a_weight_is_never_written_to(x):
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.out = nn.Parameter(torch.randn(9, 8)), nn.Linear(8, 8)

        def forward(self, x):
            return self.out(self.table[:5]) + x

    model = Positions()
    other = changed(model, "", table=nn.Parameter(model.table + 1))
    before = other.table.clone()
    diff = ts.compare(model, other, x)
    assert (blamed(diff), diff.first.op) == ([""], "getitem")
    assert torch.equal(other.table, before)


def test_a_crash_is_shown_after_the_rows_before_it(net, x):
    broken = changed(net, "blocks.1", down=nn.Linear(3, 8))
    for side, sides in {"candidate": (net, broken), "reference": (broken, net)}.items():
        diff = ts.compare(*sides, x)
        assert (diff.first.status, diff.first.module, diff.first.op) == (
            "raised",
            "blocks.1.down",
            "linear",
        )
        assert f"The {side} raised RuntimeError" in repr(diff)
        assert "shapes cannot be multiplied" in str(diff.error)
        assert set(diff.table.status[:-1]) == {"ok"}
        assert "blocks.1.act" in set(diff.table.module)


def test_the_shape_that_leads_to_a_crash_comes_first(net, x):
    diff = ts.compare(net, changed(net, "blocks.0", up=nn.Linear(8, 12)), x)
    assert blamed(diff) == ["blocks.0.up"]
    assert diff.table.status.iloc[-1] == "raised"


def test_if_both_crash_the_error_is_the_models_own(net):
    with pytest.raises(RuntimeError, match="So did the candidate"):
        ts.compare(net, net, torch.randn(2, 5, 7))


def test_past_the_budget_values_go_to_disk_with_the_same_result(net, x, monkeypatch):
    other, scope = transposed(net, "blocks.1.attn.q"), ts.load(net)
    expected = ts.compare(scope, other, x).table
    scope.budget = 1000
    assert ts.compare(scope, other, x).table.equals(expected)
    monkeypatch.setattr("shutil.disk_usage", lambda folder: type("Usage", (), {"free": 0}))
    with pytest.raises(ts.UsageError, match="Use smaller inputs"):
        ts.compare(scope, other, x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rtol": -1}, "`rtol` is a number"),
        ({"atol": "1e-3"}, "`atol` is a number"),
        ({"kwargs": [1]}, "`kwargs` is a dict"),
        ({"mapping": ["head"]}, "`mapping` is a dict"),
        ({"mapping": {"head": 3}}, "Write it as in"),
        ({"mapping": {"haed": "head"}}, "Did you mean 'head'"),
        ({"mapping": {"head": "tail"}}, "ran in the candidate"),
        ({"mapping": {"blocks.*": "head"}}, "equally many"),
    ],
)
def test_bad_options(net, x, options, message):
    with pytest.raises(ts.UsageError, match=message):
        ts.compare(net, net, x, **options)


def test_pairing_nothing_is_an_error(net, x):
    with pytest.raises(ts.UsageError, match="Nothing could be paired"):
        ts.compare(net, lambda x: None, x)
    with pytest.raises(ts.UsageError, match="Nothing could be paired"):
        ts.compare(lambda x: x.sin(), ts.load(lambda x: x.sin(), device="meta"), x)
