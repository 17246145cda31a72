"""Where Python read a tensor, a function is right for other inputs too, or refuses them."""

import math

import pytest
import torch
import transformers
from torch import nn

import tensorscope as ts
from tests.zoo import Lambda, same

X = torch.tensor([[1.0, -2.0], [3.0, 0.5]])
ALIKE = torch.tensor([[2.0, -1.0], [3.0, 1.5]])  # the same signs, and the same maximum
OTHER = torch.tensor([[-4.0, -1.0], [0.0, 2.0]])
LIMIT = -0.5


def chosen_last(x):
    first, second = x.sin(), x.cos()
    return first if x.sum() > 0 else second


def looping(x):
    y = x * 1
    while y.max() > 0.5:
        y /= 2
    return y


def named(x):
    top = x.max().item()
    print(top)
    return x / top


def written(x):
    y = x * 1
    row = y[0]
    row[0] = x.max().item()
    return y


def counted(x):
    kept = x[x > 0]
    return kept.sum() / kept.shape[0]


def stored(x, slots):
    slots.write(x, x.max().item())
    return slots.held


class Slots:
    def write(self, x, scale):
        self.held = x / scale


def bound_in_a_test(x):
    if (top := x.max().item()) > 100:
        print("large")
    return x / top


def asserted(x):
    assert x.sum().item() > 0
    return x.sin()


def compared_twice(x):
    total = x.sum().item()
    print(total)
    return x.sin() if total > 0 and total < 100 else x.cos()


def raised_before_its_test(x):
    top = x.max().item()
    top += 10
    return x.sin() if top > 12.5 else x.cos()


def limit_set_later(x):
    limit, top = 0, 0
    top = x.max().item()
    limit += 2.5
    return x.sin() if top > limit else x.cos()


READS = {
    "compared twice": compared_twice,
    "raised before its test": raised_before_its_test,
    "a limit that is set later": limit_set_later,
    "formatted": lambda x: {"3.0": x.sin, "2.0": x.cos}[f"{x.max()}"](),
    "complex": lambda x: x * complex(x.max()).real,
    "a write that is no log": lambda x: stored(x, Slots()),
    "bound in a test": bound_in_a_test,
    "asserted": asserted,
    "tested without item": lambda x: x.sin() if math.isinf((1 / x).sum()) else x.cos(),
    "if": lambda x: x.sin() if x.sum() > 0 else x.cos(),
    "if not": lambda x: x.sin() if (x == 0).sum() else x.cos(),
    "chosen last": chosen_last,
    "while": looping,
    "item": lambda x: x / x.max().item(),
    "named": named,
    "written": written,
    "compared": lambda x: x.sin() if x.sum().item() > LIMIT else x.cos(),
    "compared, reversed": lambda x: x.sin() if 0 >= float(x.sum()) else x.cos(),  # noqa: SIM300
    "tested": lambda x: x.sin() if math.isfinite((1 / x).sum().item()) else x.cos(),
    "int": lambda x: x.roll(int(x.max() + 0.5)),
    "index": lambda x: [x.sin, x.cos][x[0].argmax()](),
    "tolist": lambda x: x * sum((x > 0).flatten().tolist()),
    "numpy": lambda x: x * torch.from_numpy(x.sign().numpy()),
    "equal": lambda x: x.sin() if torch.equal(x[1], x[1].clamp(min=0.1)) else x.cos(),
    "allclose": lambda x: x.sin() if x[1].allclose(x[1] * 0, atol=2.5) else x.cos(),
    "in": lambda x: x.sin() if 3 in x else x.cos(),
    "a count": counted,
    "none found": lambda x: x.sin() if len((x == 0).nonzero()) else x.cos(),
    "a loop over none": lambda x: sum(x[x == 0] + 1, x * 2),
    "a slice's size": lambda x: x * x[: x[0].argmax()].size(0),
}


def extracted(trace, **where):
    with pytest.warns(ts.TensorscopeWarning, match=r"test_guards.py:\d+"):
        return trace.extract(**where)


@pytest.mark.parametrize("name", READS)
def test_right_or_refused(name):
    original = READS[name]
    trace = ts.trace(lambda x: original(x + 0), X)
    for function in (extracted(trace), extracted(trace, inputs=[0])):
        same(function(ALIKE), original(ALIKE))
        with pytest.raises(ts.UsageError, match=r"At test_guards.py:\d+") as caught:
            function(OTHER)
        assert list(caught.value.findings.check) == ["argument-value"]


def test_the_source_has_its_guards():
    namespace = {}
    exec(extracted(ts.trace(chosen_last, X)).source, namespace)
    same(namespace["ChosenLast"]()(ALIKE), ALIKE.sin())
    with pytest.raises(ValueError, match="Python reads at test_guards"):
        namespace["ChosenLast"]()(OTHER)


class Logging(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms, self.total = [], 0.0

    def forward(self, x):
        top = x.max().item()
        print(f"{top:.1f} of {x.tolist()}")
        self.norms.append(x.norm().item())
        self.total += float(x.sum())
        self.seen = x.detach().numpy()
        return x.sin()


def checking(x):
    top, kept = x.max(), x[x > 0]
    assert -10 < top.item() < 10
    assert len(kept) == len(kept * 2)
    low = x.min().item()
    if abs(low) > 10:
        raise ValueError(low)
    if (x == 0).any():
        print("a zero, and a top of %.1f" % top)  # noqa: UP031
    print("%.1f" % top)  # noqa: UP031
    return x.sin()


def unpacking(x):
    kept = x[x[:, 0] > -1]
    _, width = kept.shape
    print(f"{x.max():.1f}")
    return kept.sum(0) * len(kept.shape) / width


class Scaling(nn.Module):
    def forward(self, x):
        self.scale = x.max().item()
        return self.scaled(x)

    def scaled(self, x):
        return x / self.scale


class Clip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x / x.max().item()


@pytest.mark.parametrize(
    "original",
    [Logging(), checking, lambda x: x.float() * torch.ones(()).item(), lambda x: Clip.apply(x)],
    ids=["logged", "checked", "constant", "in a custom function"],
)
def test_a_read_that_fixes_nothing_has_no_guard(original):
    same(ts.trace(original, X).extract(outputs=[-1])(OTHER), original(OTHER))


def test_only_the_sizes_that_are_used_have_to_stay():
    same(extracted(ts.trace(unpacking, X))(OTHER), unpacking(OTHER))


def test_a_stored_value_that_the_model_uses_has_one():
    with pytest.raises(ts.UsageError, match="another value"):
        extracted(ts.trace(Scaling(), X), outputs=[-1])(OTHER)


def test_a_tensor_that_is_only_stored_has_one():
    with ts.load(model := nn.Tanh()).record() as trace:
        y = model(X)
        _kept = y / y.max().item()
    with pytest.raises(ts.UsageError, match="another value"):
        extracted(trace, inputs=[0], outputs=[-1])(OTHER)


def test_a_value_may_round_otherwise_in_16_bits():
    x = torch.linspace(0.1, 3, 37)
    for dtype in (torch.float16, torch.bfloat16):
        function = extracted(ts.trace(lambda x: x / (x * x).std().item(), x)).to(dtype)
        torch.testing.assert_close(function(x.to(dtype)), (x / (x * x).std()).to(dtype))
        with pytest.raises(ts.UsageError, match="another value"):
            function(x.to(dtype) * 1.1)


def test_a_transformer_that_was_traced_with_padding_takes_any_mask():
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=9, num_hidden_layers=1, **sizes)
    model, ids = transformers.BertModel(config).eval(), torch.tensor([[1, 2, 3]])
    function = ts.trace(lambda x, mask: model(x, mask)[0], ids, ids < 3).extract()
    torch.testing.assert_close(function(ids, ids > 0), model(ids)[0])


def test_a_branch_before_the_region_is_not_its_own():
    trace = ts.trace(lambda x: (x.sin() if x.sum() > 0 else x.cos()).exp(), X)
    same(trace.extract(inputs=[2])(OTHER), OTHER.exp())


def test_a_weight_that_python_read_may_be_trained():
    model = Lambda(lambda m, x: m.fc(x) * m.fc.bias.sum().item(), fc=nn.Linear(2, 2))
    function = extracted(ts.trace(model, X), outputs=[-1])
    same(function(OTHER), model(OTHER))
    function(X).sum().backward()
    torch.optim.SGD(function.parameters(), 1).step()
    with pytest.raises(ts.UsageError, match="another value"):
        function(X)


def test_a_branch_beside_a_fused_layer():
    layer = nn.TransformerEncoderLayer(2, 2, 4, batch_first=True)
    model = Lambda(lambda m, x: m.layer(x) if x.sum() > 0 else x, layer=layer).eval()
    with torch.no_grad():
        trace = ts.trace(model, X[None])
        assert trace.steps.op.iloc[-1] == "_transformer_encoder_layer_fwd"
        with pytest.raises(ts.UsageError, match="another value"):
            extracted(trace, outputs=[-1])(OTHER[None])


def test_a_branch_between_the_calls_of_a_recording():
    with ts.load(model := nn.Tanh()).record() as trace:
        y = model(X)
        print(y.mean().item())
        model(y.sin() if y.sum().item() > 0 else y.cos())
    function = extracted(trace, inputs=[0], outputs=[-1])
    same(function(ALIKE), ALIKE.sin().tanh())
    with pytest.raises(ts.UsageError, match="another value"):
        function(OTHER)
