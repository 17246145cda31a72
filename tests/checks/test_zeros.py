"""A 0 that does harm is followed to where it began, and gets an epsilon only if it may be valid."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, tensor

import tensorscope as ts
from tests.checks.sketches import Net, noise, verdicts, with_element

X = noise(4, 3)
IGNORED = torch.full((4,), -100)
MASK = with_element(torch.ones(4, 3).long(), 2, 0)
BOXES = tensor([[0.0, 0, 2, 2], [1, 1, 1, 3]])


def layer(weight=None):
    linear = nn.Linear(3, 3, bias=False)
    linear.weight.data = noise(3, 3) if weight is None else weight
    return linear


def unit(x):
    return x / x.norm(dim=-1, keepdim=True)


def prompt_only(m, x, labels):
    labels = labels.clone()
    labels[:9] = -100
    return F.cross_entropy(m.fc(x), labels)


def shifted_loss(m, x, labels, count):
    labels = F.pad(labels, (0, 1), value=-100)[1:].contiguous()
    return F.cross_entropy(m.fc(x), labels, reduction="sum") / count


def masked_mean(m, x, labels):
    kept = (labels >= 0).float()
    return (m.fc(x).sum(-1) * kept).sum() / kept.sum()


def by_a_count(m, x, mask):
    count = mask.sum().item()
    return (m.fc(x) + 1).sum() / count


def by_lengths(m, x):
    mask = torch.zeros(4, 3)
    for row, length in enumerate([3, 1, 0, 2]):
        mask[row][:length] = 1
    return m.fc(x).sum(1) / mask.sum(1)


def copied_in(m, x):
    table = torch.ones(5, 4)
    table.T[:3, 1:].copy_(x.T)
    return unit(table[:, :3])


def cleared(m, x):
    y = m.fc(x)
    y[0] += 1
    y[2].zero_()
    y[1] *= 2
    return unit(y)


# Each is the forward pass, its arguments, and words from the cause.
FROM_THE_DATA = {
    "a blank prototype": (
        lambda m: unit(torch.cat([m.fc.weight, m.blank])), (),
        "parameter `blank`, which is all zero"),
    "stacked and transposed": (
        lambda m: (w := torch.stack([m.blank[0], m.fc.weight[0]]).T) / w.square().sum(0).sqrt(),
        (), "parameter `blank`, which is all zero"),
    "a layer of zeros": (lambda m, x: unit(m.dead(x)), (X,), "`dead.weight`, which is all zero"),
    "a buffer never filled": (
        lambda m, x: x * m.spread.rsqrt(), (X,), "buffer `spread`, which is all"),
    "a blank row of the input": (lambda m, x: unit(x), (X * MASK,), "which is all zero at [2]"),
    "normalize": (lambda m, x: F.normalize(x), ((X * MASK).half(),), "is all zero at [2]"),
    "a sample of padding": (
        lambda m, x, mask: (m.fc(x) * mask).sum(1) / mask.sum(1), (X, MASK),
        "`args[1]`, which is all"),
    "in place": (lambda m, x, mask: m.fc(x).div_(mask.float()), (X, MASK), "is all zero at [2]"),
    "a box of no width": (
        lambda m, b: ((b[:, 2:] - b[:, :2]) / 0.3).log(), (BOXES,),
        "from the input `args[0]` alone"),
    "a constant column": (
        lambda m, x: m.fc((x - x.mean(0)) / x.std(0)), (with_element(X.clone(), (..., 1), 2),),
        "computed at `std(0)`"),
    "squares by a product": (lambda m, x: (x * x).mean(1).rsqrt(), (X * MASK,), "all zero at [2]"),
    "an empty target": (
        lambda m, y: 1 / (m.spread.sum() + y.sum()), (IGNORED * 0,), "`args[0]`, which is"),
    "rows looked up": (lambda m, i: unit(m.dead.weight[i]), (IGNORED * 0,), "`dead.weight`"),
    "weight norm": (
        lambda m: torch._weight_norm(torch.vstack([m.fc.weight, m.blank]), X[:, :1]), (),
        "`blank`"),
    "only padding": (
        lambda m, ids: X.sum(1) / (ids != 0).sum(1), (MASK,), "from the input `args[0]` alone"),
    "a count of nothing": (lambda m, x: m.fc(x).sum() / len(x[x > 99]), (X,), ""),
    "labels that select nothing": (
        lambda m, x, y: m.fc(x)[y != -100].square().mean(), (X, IGNORED), "so all are ignored"),
    "no positives": (lambda m, x: x.sum() / x[x > 99].sum(), (X,), "which was given no elements"),
    "labels that are all ignored": (
        lambda m, x, y: F.cross_entropy(m.fc(x), y), (X, IGNORED),
        "-100 came unchanged from the input"),
    "another ignore index": (
        lambda m, x, y: nn.NLLLoss(ignore_index=2)(m.fc(x), y), (X, IGNORED + 102),
        "label is 2, so"),
    "a prompt that fills the window": (
        prompt_only, (X, IGNORED * 0), "-100 was written at `setitem`"),
    "a count from the caller": (shifted_loss, (X, IGNORED, tensor(0)), "from the input `args[1]`"),
    "a count that is a number": (shifted_loss, (X, IGNORED, 0), "so all are ignored"),
    "a count by item": (by_a_count, (X, MASK * 0), "`args[1]`, which is all zero"),
    "a count by float": (
        lambda m, mask: X.sum() / float(mask.sum()), (MASK * 0,), "`args[0]`, which is all zero"),
    "a row never filled": (by_lengths, (X,), "written at `zeros(4, 3)`"),
    "copied through a view": (copied_in, (X * MASK,), "which is all zero at [2]"),
    "cleared through a view": (cleared, (X,), "written at `zero_`"),
    "masked out": (
        lambda m, x, mask: unit(m.fc(x).masked_fill(mask, 0)), (X, MASK == 0), "at `masked_fill`"),
    "a padding row": (
        lambda m, i: unit(F.embedding(i, X * MASK, padding_idx=2)), (tensor([1, 2]),),
        "the padding id 2"),
    "a count by difference": (
        lambda m, y: X.sum() / (len(y) - y.eq(-100).long().sum()), (IGNORED,), "all are ignored"),
    "the spread of zeros": (lambda m: X / m.blank.relu().std(), (), "parameter `blank`"),
    "a node with no edge": (
        lambda m, i: 1 / torch.zeros(3).index_add_(0, i, torch.ones(2)), (tensor([0, 1]),),
        "from the input `args[0]` alone"),
    "clamped lengths": (lambda m, n: X / n.clamp(max=2), (tensor([3, 0, 1]),), "is 0 at [1]"),
    "lengths in a list": (lambda m: X / tensor([3, 0, 1]), (), "in the list or array"),
    "a mean by hand": (masked_mean, (X, IGNORED), "so all are ignored"),
}  # fmt: skip

OTHERS = {
    "a lost epsilon": (
        lambda m, x: x / (x.norm() + 1e-12), (X.half() * 0,), "1e-12 that guards it", "an epsilon"),
    "a lost floor": (
        lambda m, x: x.clamp(min=1e-9).log(), (X.half(),), "rounds to 0 in float16", "an epsilon"),
    "squares that underflow": (
        lambda m, x: x / x.square().sum(), (torch.full((3,), 1e-5).half(),), "too small",
        "float32"),
    "small activations": (
        lambda m, x: (x * 1e-5).square().mean().rsqrt(), (X.half(),), "too small", "float32"),
    "a point's own distance": (
        lambda m, x: 1 / (x[:, None] - x).norm(dim=-1), (X,), "less itself", "those pairs"),
    "one probability": (lambda m, p: p * p.log(), (tensor([1.0, 0]),), "is 0 at [1]", "If it may"),
    "an activation": (lambda m, x: 1 / m.fc(x).relu(), (X,), "at `relu`", "Only if 0 is a valid"),
}  # fmt: skip


def run(forward, args, **options):
    members = {"fc": layer(), "dead": layer(torch.zeros(3, 3)), "spread": torch.zeros(3)}
    model = Net(forward, blank=nn.Parameter(torch.zeros(1, 3)), **members)
    trace = ts.load(model, **options).run(*args)
    assert len(verdicts(trace)) == 1
    return trace


@pytest.mark.parametrize("name", FROM_THE_DATA)
def test_a_zero_in_the_data_is_named_and_gets_no_epsilon(name):
    forward, args, words = FROM_THE_DATA[name]
    [found] = run(forward, args).findings.itertuples()
    assert words in found.cause
    assert found.hint
    assert not any(word in found.hint for word in ("eps", "clamp"))
    assert run(forward, args, stats=False).findings.cause[0] == found.cause


@pytest.mark.parametrize("name", OTHERS)
def test_a_zero_that_the_arithmetic_made(name):
    forward, args, cause, hint = OTHERS[name]
    [found] = run(forward, args).findings.itertuples()
    assert cause in found.cause
    assert hint in found.hint


@pytest.mark.parametrize(
    ("forward", "innocent"),
    [
        (lambda m: (m.blank + 1) / (m.blank + m.fc.weight[:1]).relu().amin(), "`blank`"),
        (lambda m: m.blank.sum() / 0, "`blank`"),
        (lambda m: (m.blank.sum().item() + X.sum()) / len([]), "`blank`"),
        (lambda m: torch.div(X[:1], X[:1].sign().relu() * 0, out=m.blank.data), "`blank`"),
        (lambda m: m.blank / torch.cat([m.fc.weight[0], -m.fc.weight[0]])[::3].sum(), "`blank`"),
    ],
)
def test_a_tensor_of_zeros_nearby_is_not_blamed(forward, innocent):
    assert f"goes back to the parameter {innocent}" not in run(forward, ()).findings.cause[0]


@pytest.mark.parametrize(
    ("forward", "words"),
    [
        (lambda m, mask: m.blank.square().sum(1).sqrt(), "parameter `blank`, which is all zero"),
        (lambda m, mask: (m.fc(X).square() * mask).sum(1).sqrt(), "the input `args[0]`"),
    ],
)
def test_a_zero_in_the_data_under_a_root_gets_no_epsilon(forward, words):
    model = Net(forward, fc=layer(), blank=nn.Parameter(torch.zeros(1, 3)))
    [found] = ts.trace(model, MASK).backward().findings.itertuples()
    assert words in found.cause
    assert "eps" not in found.hint
