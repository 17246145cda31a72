"""`scope.probe` blames the first step that mixes samples, sees the future or does not repeat."""

import copy
import functools
import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorscope as ts
from tests.checks.sketches import Net, gaps, noise, verdicts

X = noise(3, 5, 4)
IDS = torch.tensor([[1, 2, 3, 4, 5], [6, 7, 8, 0, 0], [9, 1, 0, 0, 0]])
FUTURE = torch.ones(5, 5, dtype=torch.bool).triu(1)
MHA = "multi_head_attention_forward"
SDPA = "scaled_dot_product_attention"


def model(body):
    return Net(
        body,
        fc=nn.Linear(4, 4),
        embed=nn.Embedding(10, 4),
        attn=nn.MultiheadAttention(4, 2),
        gru=nn.GRU(4, 4),
        norm=nn.BatchNorm1d(5),
        conv=nn.Conv1d(4, 4, 3),
        layer=nn.TransformerEncoderLayer(4, 2, 8),
        total=torch.zeros(4),
    ).eval()


def attend(x, mask):
    return (x @ x.mT).masked_fill(mask, -torch.inf).softmax(-1) @ x


def heads(x):
    return x.view(len(x), -1, 2, 2).transpose(1, 2).flatten(0, 1)


def experts(m, x):
    """Tokens are routed by their values, so the shapes inside change from run to run."""
    out, chosen = torch.zeros_like(x), x[..., 0] > 0
    out[chosen] = m.fc(x[chosen])
    return out


def remembering(m, x):
    out, m.state = m.gru(x.transpose(0, 1), getattr(m, "state", None))
    return m.fc(out)


def pooled(m, ids, mask):
    return (m.embed(ids) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


BATCH = {
    "attention": (lambda m, x: m.attn(x, x, x)[0].mean(1), MHA),
    "encoder layer": (lambda m, x: m.layer(m.fc(x)), MHA),
    "rnn": (lambda m, x: m.fc(m.gru(x)[0][:, -1]), "gru"),
    "view for transpose": (lambda m, x: m.gru(m.fc(x).view(5, 3, 4))[1][0], "view"),
    "view back": (lambda m, x: m.fc(m.gru(x.transpose(0, 1))[0].reshape(3, 5, 4)), "reshape"),
    "heads merged wrongly": (lambda m, x: heads(m.fc(x)).view(2, 3, 5, 2).sum(0), "view"),
    "softmax": (lambda m, x: m.fc(x).softmax(0) * x, "softmax"),
    "mean": (lambda m, x: m.fc(x - x.mean(0)), "mean"),
    "global maximum": (lambda m, x: m.fc(x / x.abs().max()), "max"),
    "batch norm": (lambda m, x: m.fc(m.norm.train()(x)), "batch_norm"),
    "roll": (lambda m, x: m.fc(x).roll(1, 0) + x, "roll"),
    "first sample for all": (lambda m, x: m.fc(x) + x[0], "getitem"),
    "repeat for interleave": (
        lambda m, x: (heads(x) * x[..., :2].repeat(2, 1, 1)).view(3, -1), "mul"),
    "after routing": (lambda m, x: experts(m, x).cumsum(0), "cumsum"),
    "after a logged mean": (lambda m, x: (x.mean(), m.fc(x).softmax(0)), "softmax"),
    "transposed for attention": (lambda m, x: m.layer(x.transpose(0, 1)).transpose(0, 1), None),
    "sequence-first output": (lambda m, x: m.gru(x.transpose(0, 1)), None),
    "merged with time": (lambda m, x: m.fc(x.flatten(0, 1)).view(3, 5, 4), None),
    "left merged": (lambda m, x: m.fc(x.transpose(0, 1).flatten(0, 1)), None),
    "merged with heads": (lambda m, x: attend(heads(x), FUTURE).view(3, -1), None),
    "batch norm in eval mode": (lambda m, x: m.norm(x), None),
    "a loss beside the output": (lambda m, x: (m.fc(x).mean(), m.fc(x)), None),
    "a stable softmax": (lambda m, x: (x - x.max()).softmax(-1), None),
    "routing": (experts, None),
    "sorted and unsorted": (lambda m, x: m.fc(x[(o := x[:, 0, 0].argsort())])[o.argsort()], None),
    "similarities of all pairs": (lambda m, x: x.mean(1) @ m.fc(x).mean(1).T, None),
}  # fmt: skip

CAUSAL = {
    "no mask": (lambda m, x: m.fc(F.scaled_dot_product_attention(x, x, x)), SDPA),
    "off by one": (lambda m, x: m.fc(attend(x, FUTURE.triu(2))), "matmul"),
    "same padding": (lambda m, x: m.conv(F.pad(x.mT, (1, 1))).mT, "conv1d"),
    "mean over time": (lambda m, x: attend(x, FUTURE) - x.mean(1, keepdim=True), "mean"),
    "second layer": (
        lambda m, x: F.scaled_dot_product_attention(*[attend(x, FUTURE)] * 3), SDPA),
    "after a causal convolution": (
        lambda m, x: m.conv(F.pad(x.mT, (2, 0))).softmax(-1).mT, "softmax"),
    "masked": (lambda m, x: attend(m.fc(x), FUTURE), None),
    "left padding": (lambda m, x: m.conv(F.pad(x.mT, (2, 0))).mT, None),
    "rnn": (lambda m, x: m.gru(x.transpose(0, 1))[0].transpose(0, 1), None),
    "last position only": (lambda m, x: attend(x, FUTURE)[:, -1], None),
}  # fmt: skip


def probed(body, *args, **options):
    trace = ts.load(model(body)).probe(*args, **options)
    assert trace.error is None
    return verdicts(trace)


@pytest.mark.parametrize("name", BATCH)
def test_samples_stay_apart(name):
    body, op = BATCH[name]
    assert probed(body, X) == ([f"batch-leak {op}"] if op else [])


@pytest.mark.parametrize("shape", [(2, 2, 4), (4, 4, 4)])
@pytest.mark.parametrize("name", ["attention", "rnn", "softmax", "transposed for attention"])
def test_other_axes_may_be_as_long_as_the_batch(name, shape):
    body, op = BATCH[name]
    assert probed(body, noise(*shape)) == ([f"batch-leak {op}"] if op else [])


@pytest.mark.parametrize("name", CAUSAL)
def test_the_future_stays_out(name):
    body, op = CAUSAL[name]
    assert probed(body, X, causal_axis=1) == ([f"future-leak {op}"] if op else [])


def test_an_output_axis_as_long_as_the_batch_by_chance():
    assert probed(lambda m, x: (m.fc(x), m.fc(x).mean((0, 1))), noise(4, 5, 4)) == []


@pytest.mark.parametrize("body", [lambda m, x: x.mean(1), lambda m, x: m.fc(x).flatten(0, 1)])
def test_features_as_many_as_the_positions(body):
    assert probed(body, noise(3, 4, 4), batch_axis=None, causal_axis=1) == []


def test_a_table_with_as_many_rows_as_the_batch():
    table = noise(3, 4)
    assert probed(lambda m, x, table: (x @ table.T).mean(-1), X, table) == []
    assert probed(lambda m, x, table: (x @ table.T).softmax(0), X, table) == ["batch-leak softmax"]


def of_one_size(body, *args, **options):
    """The findings and gaps for a model that refuses inputs of any other shape."""

    def fixed(m, *given):
        assert [x.shape for x in given] == [x.shape for x in args]
        return body(m, *given)

    return skipped(fixed, *args, **options)


@pytest.mark.parametrize("name", ["view for transpose", "after routing"])
def test_a_model_of_one_batch_size(name):
    body, op = BATCH[name]
    assert of_one_size(body, X) == ([f"batch-leak {op}"], "")


BY_CHANCE = {
    "rnn": BATCH["rnn"],
    "stacked": (lambda m, x: torch.stack([one * 2 for one in x]).softmax(0), "softmax"),
    "pooled": (lambda m, x: m.fc(x).mean((0, 1)), None),
    "a quantile": (lambda m, x: x[:, 0].quantile(0.5, dim=0), None),
    "a covariance": (lambda m, x: x[:, 0].T @ x[:, 1], None),
    "statistics": (lambda m, x: torch.stack([x.min(), x.max(), x.mean(), x.std()]), None),
    "a second input": (lambda m, x, y: x[:, 0] + y.softmax(0), "softmax"),
    "only the second input": (lambda m, x, y: y.softmax(0), "softmax"),
    "beside a table": (lambda m, x, y: (x @ y.T).softmax(0), "softmax"),
    "a table": (lambda m, x, y: (x @ y.T).softmax(-1), None),
    "a table that is summed": (lambda m, x, y: (x @ y.T).softmax(-1) @ y, None),
}


@pytest.mark.parametrize("name", BY_CHANCE)
def test_an_axis_as_long_as_a_fixed_batch(name):
    body, op = BY_CHANCE[name]
    args = [noise(4, 5, 4)] if body.__code__.co_argcount == 2 else [X, noise(3, 4)]
    findings, texts = of_one_size(body, *args)
    assert findings == ([f"batch-leak {op}"] if op else [])
    assert ("by chance, and the model takes no other length" in texts) == (op is None)


@pytest.mark.parametrize("body", [lambda m, x: x.mean(1), lambda m, x: m.fc(x).flatten(0, 1)])
def test_features_as_many_as_a_fixed_number_of_positions(body):
    assert of_one_size(body, noise(3, 4, 4), batch_axis=None, causal_axis=1)[0] == []


def test_a_leak_in_the_second_input():
    other = noise(3, 4)
    assert probed(lambda m, x, y: (m.fc(x), y.softmax(0)), X, other) == ["batch-leak softmax"]
    assert probed(lambda m, x, y: x[:, 0] + y.softmax(0), X, other) == ["batch-leak softmax"]


@pytest.mark.parametrize("samples", range(3, 9))
def test_a_global_maximum_is_found_whatever_values_are_drawn(samples):
    assert probed(lambda m, x: x / x.max(), noise(samples, 4)) == ["batch-leak max"]


def test_the_batch_on_another_axis():
    assert probed(lambda m, x: m.gru(x), X, batch_axis=1) == []
    assert probed(lambda m, x: x.softmax(1), X, batch_axis=1) == ["batch-leak softmax"]
    assert probed(lambda m, x: m.gru(x)[0], X, batch_axis=1, causal_axis=0) == []


def test_token_ids_with_a_mask_by_keyword():
    kwargs = {"mask": IDS > 0, "ids": IDS}
    assert probed(pooled, kwargs=kwargs) == []
    leaky = probed(lambda m, **given: pooled(m, **given).softmax(0), kwargs=kwargs)
    assert leaky == ["batch-leak softmax"]


@pytest.mark.parametrize(
    ("body", "op"),
    [
        (lambda m, x: m.fc(x + torch.randn_like(x)), "randn_like"),
        (lambda m, x: m.layer.train().dropout(m.fc(x)), "dropout"),
        (lambda m, x: nn.Linear(4, 4)(m.fc(x)), "kaiming_uniform_"),
        (lambda m, x: x + m.total.add_(1), "add_"),
        (remembering, "gru"),
    ],
)
def test_an_output_that_does_not_repeat(body, op):
    assert probed(body, X) == [f"not-repeatable {op}"]


def test_the_model_inputs_and_generator_are_left_alone():
    def body(m, x):
        m.last = m.norm(x.mul_(2)) + torch.rand(4) + m.total.add_(1)
        return m.last

    net, x = model(body).train(), X.clone()
    state, seed = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    assert len(ts.load(net).probe(x, causal_axis=1).findings) == 2
    torch.testing.assert_close((net.state_dict(), x, torch.get_rng_state()), (state, X, seed))
    assert not hasattr(net, "last")


def test_a_function_leaves_the_modules_that_it_calls_alone():
    def body(m, x):
        m.total.mul_(0.9).add_(x.detach().mean((0, 1)), alpha=0.1)
        m.seen["inputs"].append(x)
        return m.fc(x).softmax(0) + m.total

    def step(x):
        net.zero_grad()
        (out := net(x)).square().sum().backward()
        return out

    net = model(body)
    net.seen, net.fc.weight.grad = {"inputs": []}, (grad := torch.ones(4, 4))
    found = verdicts(ts.load(lambda x: step(x)).probe(X))
    assert found == ["not-repeatable mul_", "batch-leak mean"]
    assert net.fc.weight.grad is grad
    assert (grad == 1).all()
    assert (net.fc.bias.grad, net.seen, net.total.any()) == (None, {"inputs": []}, False)


def skipped(body, *args, **options):
    """The findings, and the texts of the gaps."""
    trace = ts.load(model(body)).probe(*args, **options)
    return verdicts(trace), " ".join(gaps(trace))


def only_the_example(m, x):
    assert torch.equal(x, X), "unknown input"
    return x


def only_once(m, x):
    assert not hasattr(m, "used"), "used up"
    m.used = True
    return x


def unseeded(x):
    return x + torch.tensor(np.random.default_rng().random(x.shape), dtype=x.dtype)


@pytest.mark.parametrize(
    ("body", "x", "reason"),
    [
        (lambda m, x: x.relu(), X[:1], "two or more samples on axis 0"),
        (lambda m, x: x.isnan(), X * torch.nan, "no finite value to change"),
        (lambda m, x: x.mean(), X, "no output has an axis of length 3"),
        (lambda m, x: None, X, "returned no tensor"),
        (lambda m, x: (x.relu(), x.to_sparse()), X, "cannot read output 1"),
        (lambda m, x: x[..., : 1 + torch.equal(x, X)], X, "another shape for other values"),
        (only_the_example, X, "with other values on axis 0, the model raised AssertionError"),
        (only_once, X, "determinism was skipped: the model raised AssertionError: used up"),
    ],
)
def test_an_experiment_that_could_not_be_made_is_a_gap(body, x, reason):
    findings, texts = skipped(body, x)
    assert findings == []
    assert reason in texts


def test_a_whole_probe_has_no_gap():
    assert skipped(lambda m, x: (m.fc(x).mean(), m.fc(x)), X, causal_axis=1) == ([], "")


def test_an_unseeded_output_does_not_keep_the_others_from_being_probed():
    findings, texts = skipped(lambda m, x: (unseeded(x), x.softmax(0)), X)
    assert findings == ["not-repeatable tensor", "batch-leak softmax"]
    assert "skipped output 0: it differs between runs even from one seed" in texts


def test_a_complex_output_is_probed():
    assert probed(lambda m, x: torch.fft.fft(x), X) == []
    assert probed(lambda m, x: torch.fft.fft(x.softmax(0)), X) == ["batch-leak softmax"]


def test_a_table_that_only_the_first_run_computes_is_not_blamed():
    table = functools.cache(lambda: torch.arange(4.0))
    assert probed(lambda m, x: x.sum(0) * table() + x, X) == ["batch-leak sum"]
    table.cache_clear()
    assert probed(lambda m, x: table() * x.sum(0) + x, X) == ["batch-leak sum"]


def test_an_output_that_is_all_nan_shows_no_leak_and_says_so():
    findings, texts = skipped(lambda m, x: (-x.softmax(0)).sqrt(), X)
    assert findings == ["nonfinite sqrt"]
    assert "skipped the output: it has no finite value" in texts


def test_an_empty_output_is_no_gap_unless_there_is_no_other():
    assert skipped(lambda m, x: (m.fc(x), x[:, :0]), X) == ([], "")
    assert "the output is empty" in skipped(lambda m, x: x[:, :0], X)[1]


@pytest.mark.parametrize("convert", [torch.as_tensor, torch.from_numpy])
def test_an_array_is_changed_as_a_tensor_is(convert):
    def leaky(m, batch, y):
        return convert(batch["x"]).softmax(0) + y

    array = X.numpy().copy()
    assert skipped(lambda m, x: m.fc(convert(x)), array, causal_axis=1) == ([], "")
    assert skipped(leaky, {"x": array}, X) == (["batch-leak softmax"], "")
    assert probed(lambda m, y, x: y + convert(x).softmax(0), X, array) == ["batch-leak softmax"]
    future = probed(lambda m, x: convert(x).softmax(1), array, causal_axis=1)
    assert future == ["future-leak softmax"]
    np.testing.assert_array_equal(array, X)


def test_a_leak_in_numpy_code_is_found_where_it_reaches_torch():
    found = probed(lambda m, x: m.fc(torch.as_tensor(x - x.mean(0))), X.numpy())
    assert found == ["batch-leak as_tensor"]


@pytest.mark.parametrize("shape", [(3, 3, 4), (3, 1, 4)])
def test_a_second_input_is_changed_though_other_axes_are_as_long_as_the_batch(shape):
    x, y = noise(3, 3, 4), noise(*shape)
    assert skipped(lambda m, x, y: x + y, x, y) == ([], "")
    assert skipped(lambda m, x, y: x + y.softmax(0), x, y) == (["batch-leak softmax"], "")
    assert skipped(lambda m, x, y: (m.fc(x), y.softmax(0)), x, y) == (["batch-leak softmax"], "")


def test_a_square_table_is_not_taken_for_data():
    assert skipped(lambda m, x, table: x @ table, noise(4, 4), noise(4, 4)) == ([], "")


def test_an_input_that_may_be_data_or_a_table_is_a_gap():
    findings, texts = skipped(lambda m, x, y, table: (x + y) @ table, *noise(3, 4, 4))
    assert findings == []
    assert "did not change the input of shape (4, 4): its axis 0 may have length 4" in texts


def vae(m, x):
    mean, log_variance = m.fc(x).chunk(2, -1)
    return mean + torch.randn_like(mean) * (0.5 * log_variance).exp()


@pytest.mark.parametrize(
    "body",
    [
        vae,
        lambda m, x: torch.empty_like(x).normal_().mul_(m.fc(x).exp()).add_(x),
        lambda m, x: torch.normal(x, F.softplus(m.fc(x))),
        lambda m, x: torch.distributions.Normal(m.fc(x), 1).rsample(),
        lambda m, x: m.fc(x[:, 0]).softmax(-1).multinomial(9, replacement=True),
        lambda m, x: F.gumbel_softmax(m.fc(x)),
        lambda m, x: (
            x + torch.linspace(0, 1, 99)[torch.randint(99, (3, 1, 1))] * torch.randn_like(x)
        ),
        lambda m, x: (1 - (t := torch.rand(3, 1, 1))) * x + t * torch.randn_like(x),
        lambda m, x: (m.fc(x).sigmoid() > torch.rand_like(x)).float(),
        lambda m, x: x + (m.fc(x).diag_embed() @ torch.randn(*x.shape, 1)).squeeze(-1),
        lambda m, x: torch.autograd.Variable(x.new(x.size()).normal_()) * m.fc(x).exp() + x,
        lambda m, x: torch.FloatTensor(np.random.randn(*x.shape)) * m.fc(x).exp() + x,
        lambda m, x: m.fc(torch.cat([torch.randn(len(x), 2), x[:, 0, :2]], 1)),
        lambda m, x: x + m.fc(x).exp() * torch.randn(4, generator=m.generator),
    ],
)
def test_sampling_that_is_meant_is_no_finding(body):
    net = model(body)
    net.generator = torch.Generator()
    trace = ts.load(net).probe(X, batch_axis=None)
    assert verdicts(trace) == []
    assert "taken as meant" in trace.notes[0]


@pytest.mark.parametrize(
    ("body", "op"),
    [
        (lambda m, x: m.layer.train().dropout(vae(m, x)), "dropout"),
        (lambda m, x: vae(m, m.layer.train().dropout(x)), "dropout"),
        (lambda m, x: x * (torch.rand_like(x) > 0.5), "rand_like"),
        (lambda m, x: x * torch.bernoulli(torch.full_like(x, 0.5)), "bernoulli"),
        (lambda m, x: x + 0.1 * x.std() * torch.randn_like(x), "randn_like"),
        (lambda m, x: F.linear(x, torch.randn(4, 4)), "randn"),
        (lambda m, x: x + m.fc(x) @ torch.randn(4, 4), "randn"),
        (lambda m, x: x + torch.tensor(np.random.randn(4)), "tensor"),
        (lambda m, x: m.gru(x, torch.randn(1, 5, 4))[0], "randn"),
    ],
)
def test_other_randomness_still_is(body, op):
    assert probed(body, X, batch_axis=None) == [f"not-repeatable {op}"]


@pytest.mark.parametrize("leaks", [False, True])
def test_a_rejection_sampler_mixes_no_samples(leaks):
    def body(m, x):
        z = torch.distributions.Beta(m.fc(x).exp(), x.exp()).rsample() + torch.poisson(x.exp())
        return z.softmax(0 if leaks else 1)

    assert probed(body, X) == ["batch-leak softmax"] * leaks


def test_a_lazy_module_stays_lazy():
    net, twin = (nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d()) for _ in range(2))
    weight = net[0].weight
    assert verdicts(ts.load(net).probe(X)) == ["batch-leak batch_norm"]
    assert (type(net[0]), net[0].weight is weight) == (nn.LazyLinear, True)
    outputs = [(torch.manual_seed(0), each(noise(2, 3, 6)))[1] for each in (net, twin)]
    torch.testing.assert_close(*outputs)


def test_an_iterator_is_not_advanced():
    net = model(lambda m, x, given: x * next(m.scales) + next(given))
    net.scales, given = (scales := itertools.count(1)), iter([0] * 9)
    assert verdicts(ts.load(net).probe(X, given)) == ["not-repeatable mul"]
    assert (net.scales is scales, next(scales), len(list(given))) == (True, 1, 9)

    net.scales = (x for x in range(9))
    trace = ts.load(net).probe(X, given)
    assert "the generator `scales` cannot be copied" in " ".join(gaps(trace))
    assert next(net.scales) == 0
