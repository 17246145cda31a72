"""A NaN or inf is blamed on the step that made it, and masks and cleaned values on nobody."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from math import inf, nan

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorscope as ts
from tests.checks.sketches import Net, gaps, noise, verdicts, with_element
from tests.gpu.stand_ins import measure_as_on_a_gpu

X = noise(4, 4)
HALF = X.half()
GAPS = with_element(X.clone(), (1, 2), nan)
LABELS = torch.tensor([0, 1, 2, 3])
FUTURE = torch.ones(4, 4, dtype=torch.bool).triu(1)
CAUSAL = torch.zeros(4, 4).masked_fill(FUTURE, -inf)
ROW = with_element(FUTURE.clone(), 0, True)
LOWEST = torch.finfo(torch.float32).min


def net(body, *args, **members):
    return lambda: (Net(body, **members), args or (X,))


def call(body, *args):
    return net(lambda _, *given: body(*given), *args)


def linear(weight=None, scale=1):
    layer = nn.Linear(4, 4)
    layer.weight.data = X * scale if weight is None else with_element(X.clone(), (0, 0), weight)
    return layer


def autocast(self, x):
    with torch.autocast("cpu", torch.float16):
        return self.fc(self.fc(x)).softmax(-1)


def written(x, fill, *edits):
    """Writes through views of one tensor, each a row and what to do to it."""
    out = fill(x)
    for row, edit in edits:
        edit(out[row])
    return out * 2


def assigned(x, index, value, fill=torch.clone):
    out = fill(x)
    out[index] = value
    return out


def stale(x):
    """Uninitialised memory that is known to hold NaN."""
    out = torch.empty_like(x)
    out.untyped_storage().fill_(255)  # which no tracer sees, as it does a pointer or an array
    return out


def by_kernel(make, number=nan):
    """What `make` gives, filled through its pointer as by a Triton kernel."""

    def run(x):
        out = make(x)
        elements = np.arange(out.numel(), dtype=np.float32)
        elements[1] = number
        ctypes.memmove(out.data_ptr(), elements.ctypes.data, elements.nbytes)
        return out

    return run


def attend(self, x, **masks):
    return self.attn(x, x, x, **masks)[0]


def attention():
    return nn.MultiheadAttention(4, 2, batch_first=True)


def top_k(x):
    return x.masked_fill(x < x.topk(2).values[:, -1:], -inf)


def bad_variance(number):
    norm = nn.BatchNorm1d(4).eval()
    with_element(norm.running_var, 1, number)
    return norm


# Each is the model, the op to blame, and words from the details.
COMPUTED = {
    "log 0": (call(lambda x: x.relu().log().mean()), "log", "log of 0"),
    "entropy": (call(lambda x: (x.relu() * x.relu().log()).sum()), "log", "log of 0"),
    "saturated": (call(lambda x: (1 - (99 * x).sigmoid()).log()), "log", "log of 0"),
    "0/0": (call(lambda x: (x - x) / (x - x).sum()), "div", "0/0"),
    "1/0": (call(lambda x: 1 / x.relu()), "div", "division by 0"),
    "root": (call(lambda x: x.sqrt().tanh()), "sqrt", "negative"),
    "root in place": (call(lambda x: x.clone().sqrt_()), "sqrt_", "negative"),
    "division in place": (call(lambda x: x.relu().div_(x.relu())), "div_", "0/0"),
    "division by keyword": (call(lambda x: torch.div(x, other=x.relu())), "div", "by 0"),
    "power": (call(lambda x: x**0.5), "pow", "fractional"),
    "acos": (call(lambda x: (x / x.abs() * 1.0001).acos()), "acos", "-1 to 1"),
    "std of one": (call(lambda x: x[:1].std(0)), "std", "single"),
    "empty mean": (call(lambda x: x[x > 99].mean() + x.sum()), "mean", "no elements"),
    "all ignored": (call(F.cross_entropy, X, LABELS * 0 - 100), "cross_entropy", "ignored"),
    "exp": (call(lambda x: (e := (99 * x).exp()) / e.sum(-1, keepdim=True)), "exp", "range"),
    "float16": (net(lambda m, x: m.fc(m.fc(x)), HALF, fc=linear(scale=300).half()), "linear", "65"),
    "autocast": (net(autocast, fc=linear(scale=300)), "linear", "float16"),
    "cast": (call(lambda x: (x * 1e5).half()), "half", "float16"),
    "sum in float16": (call(lambda x: (x.abs() * 1e4).sum(), HALF), "sum", "float16"),
    "tiny eps": (call(lambda x: x / (x.abs().sum() + 1e-12), HALF * 0), "div", "0/0"),
    "normalize": (call(F.normalize, HALF * 0), "normalize", "0/0"),
    "0 * -inf": (call(lambda x: (x + FUTURE * -inf).softmax(-1)), "mul", "0 times"),
    "masked row": (call(lambda x: x.masked_fill(ROW, -inf).softmax(-1)), "softmax", "masked row"),
    "masked row by where": (
        call(lambda x: torch.where(ROW, -inf, x).log_softmax(-1)), "log_softmax", "masked row"),
    "masked row by an input": (
        call(lambda x, m: (x + m).softmax(-1), X, CAUSAL.masked_fill(ROW, -inf)), "softmax", "row"),
    "masked row by a buffer": (
        net(lambda m, x: (x + m.b).softmax(-1), b=CAUSAL.masked_fill(ROW, -inf)), "softmax", "row"),
    "masked row by a cast": (
        call(lambda x: (x + (ROW * -1e9).half()).softmax(-1), HALF), "softmax", "masked row"),
    "masked row by log": (call(lambda x: (x + (~ROW).float().log()).softmax(-1)), "log", "of 0"),
    "masked row by hand": (
        call(lambda x: (s := x.masked_fill(ROW, -inf)) - s.amax(1, True)), "sub", "inf - inf"),
    "padded sample": (
        net(lambda m, x: attend(m, x, key_padding_mask=ROW[:2]), noise(2, 4, 4), attn=attention()),
        "multi_head_attention_forward", "masked row"),
    "masked entropy": (
        call(lambda x: (p := (x + CAUSAL).log_softmax(-1)) * p.exp()), "mul", "0 times"),
    "masked target": (
        call(lambda x: F.cross_entropy(x + CAUSAL, LABELS.flip(0))), "cross_entropy", "masked"),
    "overflow beside a mask": (call(lambda x: (99 * x + CAUSAL).exp()), "exp", "range"),
    "overflow under a mask": (
        call(lambda x: (x * 6e4).masked_fill(FUTURE, -inf).softmax(-1), HALF), "mul", "float16"),
    "product beside a mask": (
        call(lambda x: torch.addmm(CAUSAL.half(), x * 300, x.T * 300).softmax(-1), HALF),
        "addmm", "float16"),
    "through a view": (call(lambda x: written(x, torch.clone, (0, torch.log_))), "log_", "log"),
    "assigned": (call(lambda x: assigned(x, 1, x[0].sqrt()) + 1), "sqrt", "negative"),
    "accumulated in a view": (
        call(lambda x: written(x, torch.clone, (0, torch.log_), (1, torch.abs_))), "log_", "log"),
    "never written": (call(lambda x: assigned(x, 0, 1.0, stale) * 2), "empty_like", "never"),
    "a kernel's, viewed and read": (
        call(lambda x: by_kernel(torch.empty_like)(x).view(-1) * 2), "run", "outside"),
    "cast like a tensor of another shape": (
        call(lambda x: x.sqrt().type_as(HALF[:3, :3])), "sqrt", "negative"),
    "written into empty": (
        call(lambda x: assigned(x, slice(None), x.sqrt(), stale)), "sqrt", "negative"),
    "written through a view of empty": (
        call(lambda x: written(x, stale, (slice(None), lambda v: v.copy_(x.log())))), "log", "log"),
    "cleaned beside a fault": (call(lambda x: x.sqrt().nan_to_num() + x.acos()), "acos", "1"),
    "cleaned input, then a fault": (call(lambda x: x.nan_to_num().log(), GAPS), "log", "log"),
    "the unused branch comes first": (
        call(lambda x: torch.where(x > 0, x.sqrt(), x.log())), "log", "negative"),
    "the same with a method": (call(lambda x: x.sqrt().where(x > 0, x.log())), "log", "negative"),
    "the NaN is filled over": (
        call(lambda x: (x.sqrt() + 1 / (x * 0)).masked_fill(x < 0, 0)), "div", "division by 0"),
    "a harmless inf beside 0/0": (
        call(lambda x: torch.where(x > 0, x * 0, x.relu().log()) / FUTURE), "div", "0/0"),
    "returned after a write to its view": (
        call(lambda x: (y := x.clone(), y[0].log_())[0]), "log_", "negative"),
    "missing targets are left out": (
        call(lambda x, y: (y * 2 - x.sqrt())[y == y].sum(), X, GAPS), "sqrt", "negative"),
    "a padded row is left out": (
        call(lambda x: (x.masked_fill(ROW, -inf).softmax(-1) - 9).log()[1:]), "log", "negative"),
    "the earlier NaN is sliced off": (
        call(lambda x: torch.cat([x.sqrt(), x.acos()]).T[:, 4:]), "acos", "-1 to 1"),
    "a NaN constant": (call(lambda x: x.masked_fill(FUTURE, nan) @ x), "masked_fill", "NaN"),
    "kl_div": (call(lambda x: F.kl_div(x, x.log_softmax(-1), reduction="sum")), "kl_div", "target"),
    "negative variance": (net(lambda m, x: m.n(x), n=bad_variance(-1)), "batch_norm", "variance"),
    "logdet": (call(lambda x: (x * 0).logdet()), "logdet", "infinite"),
    "a mask pooled into a layer": (
        net(lambda m, x: m.fc(x.masked_fill(ROW[0], -inf).amax(0)), fc=linear()), "linear", "inf"),
}  # fmt: skip

FROM_OUTSIDE = {
    "input": (net(lambda m, x: m.fc(x), GAPS, fc=linear()), "linear input"),
    "infinite input": (
        net(lambda m, x: m.fc(x), with_element(X.clone(), (0, 0), inf), fc=linear()),
        "linear input"),
    "log-scaled input": (net(lambda m, x: m.fc(x), X.relu().log(), fc=linear()), "linear input"),
    "input, cleaned on one path": (call(lambda x: x.nan_to_num() + x.tanh(), GAPS), "tanh input"),
    "input, changed in place": (lambda: (lambda x: x.mul_(2), (GAPS.clone(),)), "mul_ input"),
    "input, returned as it is": (call(lambda x: (x.nansum(), x.flatten()), GAPS), "flatten input"),
    "input, after a write to its view": (
        lambda: (lambda x: (x[0].mul_(2), x + 1), (GAPS.clone(),)), "add input"),
    "target": (call(lambda x, y: F.mse_loss(x * 2, y), X, GAPS), "mse_loss input"),
    "parameter": (net(lambda m, x: m.fc(x).relu(), fc=linear(nan)), "linear parameter"),
    "infinite parameter": (net(lambda m, x: m.fc(x), fc=linear(inf)), "linear parameter"),
    "input and parameter": (net(lambda m, x: m.fc(x), GAPS, fc=linear(nan)), "linear input"),
    "buffer": (net(lambda m, x: m.n(x), n=bad_variance(nan)), "batch_norm buffer"),
    "infinite buffer": (
        net(lambda m, x: x * m.scale, scale=torch.tensor([1, 2, inf, 3])), "mul buffer"),
}  # fmt: skip

ABSORBED = {
    "rsqrt": (call(lambda x: x * x.pow(2).mean().rsqrt(), HALF * 300), "pow"),
    "norm": (call(lambda x: x / x.norm(), HALF * 2e4), "norm"),
    "tanh": (call(lambda x: (x @ x).tanh(), HALF * 300), "matmul"),
    "clamp": (call(lambda x: (x * x).clamp(max=6e4), HALF * 300), "mul"),
    "nan_to_num": (call(lambda x: (x * x).nan_to_num(), HALF * 300), "mul"),
    "argmax": (call(lambda x: (x @ x).argmax(-1), HALF * 300), "matmul"),
    "beside a mask": (call(lambda x: (x + CAUSAL.half()).exp().tanh(), HALF * 30), "exp"),
    "to a mask": (call(lambda x: (-x).mul(x).float().logsumexp(-1), HALF * 200), "mul"),
}

HEALTHY = {
    "causal buffer": net(lambda m, x: (x + m.b).softmax(-1), b=CAUSAL),
    "causal input": call(lambda x, m: (x + m).softmax(-1), X, CAUSAL),
    "causal constant": call(lambda x: (x + torch.full((4, 4), -inf).triu(1)).softmax(-1)),
    "mask by log": call(lambda x: (x + (~FUTURE).float().log()).softmax(-1)),
    "masks add up": call(lambda x: (x + FUTURE * LOWEST + FUTURE * LOWEST).softmax(-1)),
    "masks add up in place": call(
        lambda x: x.masked_fill(FUTURE, LOWEST).add_(FUTURE * LOWEST).softmax(-1)),
    "lowest, scaled": call(lambda x: (x.masked_fill(FUTURE, LOWEST) / 0.5).softmax(-1)),
    "lowest, scaled in place": call(lambda x: x.masked_fill(FUTURE, LOWEST).div_(0.5).softmax(-1)),
    "lowest, cast": call(lambda x: (x + FUTURE * LOWEST).bfloat16().softmax(-1)),
    "lowest, in log_softmax": call(
        lambda x: (x * 99).masked_fill(FUTURE, -65504).log_softmax(-1).exp(), HALF),
    "lowest, summed": call(lambda x: (x + torch.stack([FUTURE * LOWEST] * 2).sum(0)).softmax(-1)),
    "-1e9 in float16": call(lambda x: (x + FUTURE.half() * -1e9).softmax(-1), HALF),
    "-1e9 cast": call(lambda x: (x + FUTURE * -1e9).half().softmax(-1)),
    "masked logits returned": call(lambda x: top_k(x).log_softmax(-1)),
    "masked logits sampled": call(lambda x: top_k(x).softmax(-1).multinomial(1)),
    "masked by assignment": call(lambda x: assigned(x, FUTURE, -inf).softmax(-1)),
    "masked through a view": call(lambda x: written(x, torch.clone, (1, lambda v: v.fill_(-inf)))),
    "masked distances": call(lambda x: torch.cdist(x, x).fill_diagonal_(inf).min(1).values),
    "masked distances from outside": call(lambda x, m: (x + m).sort().values, X, -CAUSAL),
    "running minimum": net(lambda m, x: torch.minimum(m.low, x[0]), low=torch.full((4,), inf)),
    "attention": net(lambda m, x: attend(m, x, attn_mask=CAUSAL), attn=attention()),
    "masked row, cleaned": call(lambda x: x.masked_fill(ROW, -inf).softmax(-1).masked_fill(ROW, 0)),
    "masked row, not read": call(lambda x: x.masked_fill(ROW, -inf).softmax(-1)[1:]),
    "masked row in sdpa": call(lambda x: F.scaled_dot_product_attention(x, x, x, ~ROW)),
    "log 0, absorbed": call(lambda x: x.relu().log().exp()),
    "log 0, clamped": call(lambda x: x.relu().log().clamp(min=-100)),
    "1/0, assigned over": call(lambda x: assigned(r := x.relu() ** -0.5, r.isinf(), 0)),
    "1/0 of integers": call(lambda x: (1 / LABELS).nan_to_num(posinf=0) * x),
    "1/0 in place": call(lambda x: x.relu().pow_(-1).clamp(max=9)),
    "1/0 by keyword": call(lambda x: torch.div(x, other=x.relu()).tanh()),
    "1/0 with a rounding mode": call(lambda x: x.div(x.relu(), rounding_mode="floor").tanh()),
    "log 0 under a mask": call(lambda x: (x.abs() * ~FUTURE).log().masked_fill(FUTURE, -inf)),
    "overflow, only for its shape": call(lambda x: torch.zeros_like((99 * x).exp())),
    "GELU's cube": call(lambda x: x * (x + 0.04 * x.pow(3)).tanh(), HALF * 50),
    "unused overflow": call(lambda x: torch.where(x < 0, (99 * x).exp(), x)),
    "overflow, assigned over": call(lambda x: assigned((99 * x).exp(), x > 0, 1)),
    "imputed": call(lambda x: torch.where(x.isnan(), x.nanmean(), x), GAPS),
    "missing targets": call(lambda x, y: F.mse_loss(x[y == y], y[y == y]), X, GAPS),
    "cleaned through a view": call(
        lambda x: written(x, torch.clone, (1, torch.nan_to_num_)), GAPS),
    "empty, overwritten": call(
        lambda x: written(x, stale, *[(i, torch.zero_) for i in range(4)])),
    "a kernel's finite output": call(by_kernel(torch.empty_like, 1.0)),
    "a kernel's mask": call(by_kernel(torch.zeros_like, -inf)),
    "a mask written into empty": call(lambda x: written(
        x, stale, (slice(None), torch.zero_), (0, lambda row: row.fill_(-inf)))),
    "a mask that is returned": call(lambda x, mask: (x + 1, mask), X, CAUSAL),
    "an overflow that a slice drops": call(lambda x: torch.ops.aten.slice(
        (x * 0 + torch.arange(4.0) * 40).exp(), 1, 0, 2)),
    "an unused row of NaN": net(
        lambda m, x: m.table[x], LABELS[2:], table=nn.Parameter(GAPS.clone())),
    "NaN statistics in train mode": net(lambda m, x: m.n(x), n=bad_variance(nan).train()),
    "log-probabilities": call(lambda x: torch.distributions.Categorical(logits=top_k(x)).entropy()),
}  # fmt: skip


@pytest.fixture(params=["at once", "deferred"])
def timing(request, monkeypatch):
    """On a GPU the statistics arrive after the run, when the operands are gone."""
    if request.param == "deferred":
        measure_as_on_a_gpu(monkeypatch)


def run(case, **options):
    model, args = case()
    return ts.load(model, **options).run(*args)


@pytest.mark.parametrize("name", COMPUTED)
def test_the_step_that_made_it_is_blamed(name, timing):
    case, op, words = COMPUTED[name]
    trace = run(case)
    assert verdicts(trace) == [f"nonfinite {op}"]
    found = trace.findings.iloc[0]
    assert words in found.details
    assert found.cause_step == found.step == trace.lineage(0).step.iloc[0]


@pytest.mark.parametrize("name", FROM_OUTSIDE)
def test_the_first_reader_of_bad_data_is_blamed(name, timing):
    case, verdict = FROM_OUTSIDE[name]
    trace = run(case)
    assert verdicts(trace) == [f"nonfinite-source {verdict}"]
    assert trace.findings.cause_step.isna().all()


@pytest.mark.parametrize("name", [*COMPUTED, *FROM_OUTSIDE])
def test_findings_are_the_same_without_statistics(name):
    case = (COMPUTED | FROM_OUTSIDE)[name][0]
    assert run(case, stats=False).findings.to_dict() == run(case).findings.to_dict()


@pytest.mark.parametrize("stats", [True, False])
@pytest.mark.parametrize("number", [nan, inf])
@pytest.mark.parametrize(
    ("make", "then", "op"),
    [
        (torch.empty_like, lambda y: y, "run"),
        (torch.empty_like, lambda y: y.view(2, 8).T, "run"),
        (torch.zeros_like, lambda y: y, "run"),
        (torch.relu, lambda y: y, "relu"),
    ],
)
def test_an_output_that_a_kernel_wrote_is_checked(make, then, op, number, stats, timing):
    trace = run(call(lambda x: then(by_kernel(make, number)(x))), stats=stats)
    assert verdicts(trace) == [f"nonfinite {op}"]
    start = "`run` gave" if op == "run" else "The output has"
    assert trace.findings.details[0].startswith(f"{start} 1 {'inf' if number > 0 else 'NaN'}")
    assert gaps(trace) == []


PLAIN = {
    "item": (lambda x: x.log().sum().item(), ["nonfinite log"]),
    "inf": (lambda x: float((x.abs() * 1e4).exp().sum()), ["nonfinite exp"]),
    "array": (lambda x: x.sqrt().numpy(), ["nonfinite sqrt"]),
    "list": (lambda x: (x + 1, {"scores": x.log().tolist()}), ["nonfinite log"]),
    "beside a cleaned NaN": (
        lambda x: (x.log().sum().item(), x.sqrt().nan_to_num()), ["nonfinite log"]),
    "made in NumPy": (lambda x: (x + 1).numpy() * nan, ["nonfinite"]),
    "constant inf": (lambda x: (x.sum().item(), inf), []),
    "mask": (lambda x: x.masked_fill(FUTURE, -inf).numpy(), []),
    "only looked at": (lambda x: (x.log().sum().item(), x + 1)[1], []),
}  # fmt: skip


@pytest.mark.parametrize("stats", [True, False])
@pytest.mark.parametrize("name", PLAIN)
def test_numbers_and_arrays_are_outputs_too(name, stats, timing):
    function, expected = PLAIN[name]
    assert verdicts(run(call(function), stats=stats)) == expected


@pytest.mark.parametrize("stats", [True, False])
def test_a_nan_from_another_thread_is_reported(stats):
    with ThreadPoolExecutor(1) as pool:
        trace = run(call(lambda x: pool.submit(torch.log, x).result()), stats=stats)
        assert verdicts(trace) == ["nonfinite-source"]


@pytest.mark.parametrize("has_loss", [True, False])
def test_a_loss_without_statistics_is_a_gap(has_loss):
    with ts.load(model := linear(), stats=False).record() as trace:
        y = model(X)
        if has_loss:
            y.log().sum().backward()
    assert ["outside the model" in gap for gap in gaps(trace)] == [True] * has_loss


@pytest.mark.parametrize("make", [torch.empty_like, torch.zeros_like])
def test_what_a_kernel_wrote_has_no_reproducer(make, tmp_path):
    with pytest.raises(ts.UsageError, match="No traced op gave this NaN"):
        run(call(by_kernel(make))).reproducer(tmp_path / "script")


@pytest.mark.parametrize("stats", [True, False])
def test_a_nan_that_is_only_handed_back_is_reported_once(stats, timing):
    assert verdicts(run(call(lambda x: x, GAPS), stats=stats)) == ["nonfinite-source  input"]
    both = run(call(lambda x: (x, x + 1), GAPS), stats=stats)
    assert verdicts(both) == ["nonfinite-source add input"]


@pytest.mark.parametrize("name", ABSORBED)
def test_an_absorbed_overflow_is_a_warning(name, timing):
    case, op = ABSORBED[name]
    assert verdicts(run(case)) == [f"absorbed-overflow {op}"]


@pytest.mark.parametrize("related", [True, False])
def test_a_nan_points_at_an_overflow_that_went_into_its_operands(related, timing):
    def forward(x):
        normed = x * x.pow(2).mean().rsqrt()
        zeros = normed if related else x * 0
        return zeros / zeros.norm(), normed

    trace = ts.trace(forward, torch.full((4,), 300.0).half())
    assert verdicts(trace) == ["nonfinite div", "absorbed-overflow pow"]
    assert ("overflow, at `pow" in trace.findings.cause[0]) == related
    assert (trace.findings.hint[0] == "Fix that overflow first.") == related


@pytest.mark.parametrize("name", HEALTHY)
def test_masks_and_cleaned_values_are_no_finding(name, timing):
    trace = run(HEALTHY[name])
    assert trace.error is None
    assert verdicts(trace) == []


@pytest.mark.parametrize(
    "consume",
    [
        lambda p: p.multinomial(1),
        lambda p: F.binary_cross_entropy(p, p.detach()),
        lambda p: torch.distributions.Categorical(p, validate_args=True),  # compiling turns it off
        lambda p: torch.linalg.cholesky(p),
    ],
)
def test_a_nan_that_makes_an_op_raise_is_traced(consume, timing):
    trace = ts.trace(lambda x: consume(x.sqrt().softmax(-1)), X)
    assert trace.error is not None
    assert verdicts(trace)[-1] == "nonfinite sqrt"
    assert trace.findings.cause_step[0] == 0


def test_a_nan_is_not_blamed_for_a_clash_of_shapes():
    assert len(ts.trace(lambda x: x.sqrt() @ x[:3], X).findings) == 1


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (lambda y: y.relu().log().mean().item(), ["nonfinite log"]),
        (lambda y: y.sqrt().mean().backward(), ["nonfinite sqrt"]),
        (lambda y: top_k(y).softmax(-1).multinomial(1), []),
        (lambda y: y.sqrt().nan_to_num().sum(), []),
        (lambda y: y.sqrt().isnan().any(), []),
    ],
)
def test_a_loss_in_a_record_body(loss, expected, timing):
    scope = ts.load(linear())
    with scope.record() as trace:
        loss(scope.model(X))
    assert verdicts(trace) == expected


def test_a_train_step_that_cannot_be_replayed(timing):
    scope = ts.load(model := linear())
    optimizer = torch.optim.SGD(model.parameters())
    with scope.record() as trace:
        model(X).sqrt().mean().backward()
        optimizer.step()
    assert verdicts(trace) == ["nonfinite sqrt"]


@pytest.mark.parametrize("edit", [lambda x: x * nan, lambda x: x.fill_(nan)])
@pytest.mark.parametrize("where", ["0", "1"])
def test_a_nan_from_a_hook_is_the_hooks(where, edit, timing):
    scope = ts.load(nn.Sequential(linear(), linear()))
    scope.hook(where, lambda name, x, layer: edit(x))
    [found] = scope.run(X).findings.itertuples()
    assert found.check == "nonfinite-source"
    assert f"`{where}`" in found.cause


@pytest.mark.parametrize(
    ("name", "layer", "op"),
    [
        ("distilbert/distilgpt2", "transformer.h.4.mlp.c_proj", "addmm"),
        ("microsoft/resnet-50", "resnet.encoder.stages.2.layers.3.layer.1.convolution", "conv2d"),
    ],
)
@torch.no_grad()
def test_faults_deep_in_pretrained_models(pretrained, name, layer, op):
    scope = ts.load(pretrained(name), dtype=torch.float16)
    x = torch.tensor([[464, 3139, 286]]) if "gpt" in name else noise(1, 3, 32, 32)
    assert verdicts(scope.run(x)) == []
    weight = scope.model.get_submodule(layer).weight
    weight.div_(weight.abs().max()).mul_(6e4)
    overflow = scope.run(x)
    with_element(weight, (5, 7), nan)
    for trace, verdict in [
        (overflow, f"nonfinite {op}"),
        (scope.run(x), f"nonfinite-source {op} parameter"),
    ]:
        assert verdicts(trace) == [verdict]
        assert trace.findings.module[0] == layer


@pytest.mark.parametrize("dims", [{}, {"in_dims": 1}, {"out_dims": 1}])
def test_a_nan_is_followed_into_and_out_of_vmap(dims):
    x = torch.tensor([[1.0, -1, 2], [3, 4, 5]])
    logs = torch.vmap(lambda row: row.log() + 1, **dims)
    assert verdicts(ts.trace(logs, x)) == verdicts(ts.trace(lambda x: logs(x).sum(), x))
    assert verdicts(ts.trace(logs, x)) == ["nonfinite log"]
    assert verdicts(ts.trace(lambda x: logs(x.sqrt()), x)) == ["nonfinite sqrt"]
    assert list(ts.trace(logs, x.sqrt()).findings.origin) == ["input"]
    masked = torch.vmap(lambda row: row.masked_fill(row < 0, -torch.inf), **dims)
    assert verdicts(ts.trace(masked, x)) == []
