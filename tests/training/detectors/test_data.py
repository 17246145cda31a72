"""Labels, features, batches and running statistics that are wrong, and those that only look so."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from tests.checks.sketches import Net, noise
from tests.training.detectors.small_loops import rows, trained

pytestmark = pytest.mark.filterwarnings("ignore::tensorscope.TensorscopeWarning")

X = noise(10, 16, 6)
CLASSES = X[..., :3].argmax(2)
ZEROS = CLASSES * 0
RARE = (torch.arange(160).view(10, 16) == 150).long()
OUTCOME = X.sum(2, keepdim=True).sin()
ONES = torch.ones(16, 1)


def with_column(x, column):
    return torch.cat([x[:, :5], column], 1)


def by_candidate(m, x):
    return torch.stack([m.one(x), m.one(-x), m.one(x * x)], 1)[..., 0]


def sampled(m, x, y):
    code = m.three(with_column(x, y))
    return F.mse_loss((code + torch.randn_like(code)).sum(1, keepdim=True), y)


def sines(step):
    wave = (torch.arange(7) + torch.arange(16)[:, None] + step).mul(torch.pi / 2).add(0.3).sin()
    return wave[:, :6], wave[:, 6:]


# Each is a loss from the model, a batch and the step, and its finding or None.
CASES = {
    "one class": (
        lambda m, x, t: F.cross_entropy(m.three(x), ZEROS[t]), "constant-target cross_entropy"),
    "one class, by a module": (
        lambda m, x, t: m.criterion(m.three(x), ZEROS[t] + 2), "constant-target cross_entropy"),
    "all ignored": (
        lambda m, x, t: F.cross_entropy(m.three(x), ZEROS[t] - 100, reduction="sum"),
        "constant-target cross_entropy"),
    "truncated": (
        lambda m, x, t: F.cross_entropy(m.three(x), (CLASSES[t] / 255).long()),
        "constant-target long"),
    "argmax of one column": (
        lambda m, x, t: F.cross_entropy(m.three(x), CLASSES[t][:, None].argmax(1)),
        "constant-target argmax"),
    "never above the threshold": (
        lambda m, x, t: F.binary_cross_entropy_with_logits(m.one(x), (OUTCOME[t] > 127).float()),
        "constant-target gt"),
    "a rare class": (lambda m, x, t: F.cross_entropy(m.three(x), RARE[t]), None),
    "a rare class, by a module": (lambda m, x, t: m.criterion(m.three(x), RARE[t]), None),
    "pseudo-labels": (
        lambda m, x, t: F.cross_entropy(m.three(x), m.three(x).argmax(1).clamp(max=0)), None),
    "made-up labels": (
        lambda m, x, t: F.cross_entropy(m.three(x), torch.zeros(16, dtype=torch.long)), None),
    "labels made once": (lambda m, x, t: F.binary_cross_entropy(m.one(x).sigmoid(), ONES), None),
    "the first candidate": (lambda m, x, t: F.cross_entropy(by_candidate(m, x), ZEROS[t]), None),
    "the better of a pair": (
        lambda m, x, t: F.binary_cross_entropy_with_logits(m.one(x) - m.one(-x), ONES + 0 * t),
        None),

    "a leak": (
        lambda m, x, t: F.mse_loss(m.one(with_column(x, OUTCOME[t])), OUTCOME[t]),
        "target-in-input linear"),
    "a leak, written out": (
        lambda m, x, t: (OUTCOME[t] - m.one(with_column(x, OUTCOME[t]))).pow(2).mean(),
        "target-in-input linear"),
    "a leak, standardised": (
        lambda m, x, t: F.l1_loss(m.one(with_column(x, (OUTCOME[t] - 0.1) / 0.7123)), OUTCOME[t]),
        "target-in-input linear"),
    "the label": (
        lambda m, x, t: m.criterion(m.three(with_column(x, CLASSES[t][:, None])), CLASSES[t]),
        "target-in-input linear"),
    "the end of a window": (
        lambda m, x, t: F.mse_loss(m.series(x[..., None])[0][:, -1, :1], x[:, -1:]),
        "target-in-input gru"),
    "an autoencoder": (lambda m, x, t: F.mse_loss(m.three(x).repeat(1, 2), x), None),
    "a head for each column": (
        lambda m, x, t: sum(F.mse_loss(m.three(x)[:, i], x[:, i]) for i in range(3)), None),
    "a residual forecaster": (
        lambda m, x, t: F.mse_loss(x[:, -1:] + m.one(x), x[:, -1:] + 0.01 * OUTCOME[t]), None),
    "a toy problem": (lambda m, x, t: F.mse_loss(m.one(x), 3 * x[:, :1] + 2), None),
    "a periodic series": (lambda m, x, t: F.mse_loss(m.one(sines(t)[0]), sines(t)[1]), None),
    "a conditional VAE": (lambda m, x, t: sampled(m, x, OUTCOME[t]), None),
}  # fmt: skip


IN_THE_LOOP = [name for name in CASES if "class" in name] + ["labels made once", "a leak"]


@pytest.mark.parametrize(
    ("name", "where"), [*((x, "model") for x in CASES), *((x, "loop") for x in IN_THE_LOOP)]
)
def test_targets(name, where):
    loss, expected = CASES[name]
    torch.manual_seed(0)
    layers = {"one": nn.Linear(6, 1), "three": nn.Linear(6, 3), "criterion": nn.CrossEntropyLoss()}
    model = Net(loss, series=nn.GRU(1, 2, batch_first=True), **layers)
    run = model if where == "model" else lambda *args: loss(model, *args)
    assert rows(trained(model, lambda t: run(X[t], t), 10)) == ([expected] if expected else [])


TEXT = torch.randint(1, 20, (5, 9), generator=torch.Generator().manual_seed(0))
MASKED = (torch.arange(45).view(5, 9) % 3 == 0) | (torch.arange(9) == 4)


def scores(m, tokens, is_causal=True):
    hidden = m.embed(tokens)
    mixed = F.scaled_dot_product_attention(hidden, hidden, hidden, is_causal=is_causal)
    return m.out(hidden + mixed)


def masked_by(m, tokens, hidden):
    embedded = m.embed(tokens)
    weights = (embedded @ embedded.mT).masked_fill(hidden, -torch.inf).softmax(-1)
    return flat(m.out(embedded + weights @ embedded), tokens)


def flat(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def with_start(m, text):
    hidden = torch.cat([torch.zeros(5, 1, 4), m.embed(text[:, :-1])], 1)
    return flat(m.out(m.rnn(hidden.transpose(0, 1))[0]), text.T)


SHIFTS = {
    "twice": (lambda m, s: flat(scores(m, s[:, :-1])[:, :-1], s[:, 2:]), "2 positions ahead"),
    "not at all": (lambda m, s: F.cross_entropy(scores(m, s).mT, s), "only learns to copy"),
    "time first": (lambda m, s: flat(m.out(m.rnn(m.embed(s.T))[0]), s.T), "only learns to copy"),
    "backwards": (lambda m, s: flat(scores(m, s)[:, 1:], s[:, :-1]), "before its own"),
    "under a mask": (
        lambda m, s: masked_by(m, s, torch.ones(9, 9).tril() == 0), "only learns to copy"),
    "under a padding mask": (lambda m, s: masked_by(m, s, torch.arange(9).expand(9, 9) > 6), None),
    "one-hot": (
        lambda m, s: flat(m.out(m.rnn(F.one_hot(s.T, 20).float() @ m.embed.weight)[0]), s.T),
        "only learns to copy"),
    "by the loop": (lambda m, s: flat(scores(m, s[:, :-1]), s[:, 1:]), None),
    "by the loss": (lambda m, s: flat(scores(m, s)[:, :-1], s[:, 1:]), None),
    "after a prompt": (lambda m, s: flat(scores(m, s)[:, 2:-1], s[:, 3:]), None),
    "by a start vector": (with_start, None),
    "two heads": (
        lambda m, s: flat((y := scores(m, s))[:, :-1], s[:, 1:]) + flat(y[:, :-2], s[:, 2:]), None),
    "masked": (
        lambda m, s: flat(scores(m, s * ~MASKED, False), s.where(MASKED, -100)), None),
    "from a final state": (
        lambda m, s: flat(m.out(m.rnn(torch.zeros(9, 5, 4), m.rnn(m.embed(s.T))[1])[0]), s.T),
        None),
    "an autoencoder": (lambda m, s: flat(scores(m, s, False), s), None),
}  # fmt: skip


@pytest.mark.parametrize("name", SHIFTS)
def test_next_tokens(name):
    loss, words = SHIFTS[name]
    model = Net(loss, embed=nn.Embedding(20, 4), rnn=nn.LSTM(4, 4), out=nn.Linear(4, 20))
    found = trained(model, lambda t: model(TEXT), 2)
    assert rows(found) == ["target-misaligned cross_entropy"] * bool(words)
    assert all(words in details for details in found.details)


ROWS = TensorDataset(X.flatten(0, 1), OUTCOME.flatten(0, 1))


class IgnoresItsIndex(Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[0]


class Unsharded(IterableDataset):
    def __iter__(self):
        return (ROWS[index] for index in range(len(ROWS)))


def restarted(loader):
    return lambda: next(iter(loader))


def ignoring(batches):
    first = ROWS[:16]
    return lambda: (next(batches), first)[1]


def reseeded():
    torch.manual_seed(0)
    return ROWS[torch.randperm(len(ROWS))[:16]]


def epochs(loader):
    while True:
        yield from loader


# Each makes the function that gives a step its batch.
BATCHES = {
    "restarted": (lambda: restarted(DataLoader(ROWS, 16)), "started anew"),
    "index ignored": (lambda: iter(DataLoader(IgnoresItsIndex(), 16)).__next__, "all the same"),
    "workers": (lambda: iter(DataLoader(Unsharded(), 16, num_workers=2)).__next__, "each worker"),
    "never used": (lambda: ignoring(iter(DataLoader(ROWS, 16))), "none of them"),
    "reseeded": (lambda: reseeded, "the same rows"),
    "restarted, but shuffled": (lambda: restarted(DataLoader(ROWS, 16, shuffle=True)), None),
    "full batch": (lambda: restarted(DataLoader(ROWS, 160)), None),
    "full batch, by epochs": (lambda: epochs(DataLoader(ROWS, 160)).__next__, None),
    "short epochs": (lambda: epochs(DataLoader(ROWS, 80)).__next__, None),
    "a training split": (lambda: lambda: ROWS[:100], None),
}


@pytest.mark.parametrize("name", BATCHES)
def test_batches(name):
    make, words = BATCHES[name]
    model, draw = nn.Linear(6, 1), []

    def loss(step):
        draw.append(draw[0] if draw else make())
        x, y = draw[0]()
        return F.mse_loss(model(x), y)

    found = trained(model, loss, 8)
    assert list(found.check) == ["repeated-batch"] * bool(words)
    assert all(words in details for details in found.details)


def test_one_batch_may_be_validated_again_and_again():
    model, loader = nn.Linear(6, 1), DataLoader(ROWS, 16)

    def loss(step):
        with torch.no_grad():
            model(next(iter(loader))[0])
        return F.mse_loss(model(X[step]), OUTCOME[step])

    assert rows(trained(model, loss)) == []


@pytest.mark.parametrize(
    ("momentum", "steps", "prepare", "words"),
    [
        (0, 3, lambda x: x, "momentum of 0,"),
        (1e-4, 25, lambda x: x, "momentum of 0.0001"),
        (0.5, 10, lambda x: 255 * x, "standard deviations"),
        (0.5, 10, lambda x: x / 255, "times less"),
        (0.5, 10, lambda x: x + 1, None),
        (0.5, 10, torch.zeros_like, None),
        (0.01, 10, lambda x: x, None),
    ],
)
def test_running_statistics(momentum, steps, prepare, words):
    torch.manual_seed(0)
    norm, data = nn.BatchNorm1d(4, momentum=momentum), 5 * X + 20
    model = nn.Sequential(nn.Linear(6, 4), norm, nn.Linear(4, 1))
    validate = torch.no_grad()(lambda: model.eval()(prepare(data[0])))
    found = trained(
        model, lambda t: F.mse_loss(model(data[t % 10]), OUTCOME[t % 10]), steps, after=validate
    )
    assert rows(found) == ["norm-statistics batch_norm"] * bool(words)
    assert all(words in details for details in found.details)


@pytest.mark.parametrize("copied", ["parameters", "all", "none"])
def test_an_average_needs_the_statistics_too(copied):
    model = nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 1))
    average = copy.deepcopy(model).eval()

    @torch.no_grad()
    def validate():
        state = {"parameters": dict(model.named_parameters()), "all": model.state_dict()}
        for name, tensor in state.get(copied, {}).items():
            average.state_dict()[name].copy_(tensor)
        average(X[0] + 1)

    both = nn.ModuleList([model, average])
    found = trained(both, lambda t: F.mse_loss(model(X[t] + 1), OUTCOME[t]), 3, after=validate)
    assert rows(found) == ["norm-statistics batch_norm"] * (copied == "parameters")


def test_tracking_that_is_switched_off_too_late():
    model = nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 1))
    model[0].track_running_stats = False
    validate = torch.no_grad()(lambda: model.eval()(X[0] + 1))
    found = trained(model, lambda t: F.mse_loss(model(X[t] + 1), OUTCOME[t]), 3, after=validate)
    assert "`track_running_stats` off" in found.details.item()


def test_a_critic_may_recover_the_code_that_a_generator_was_given():
    maker, critic = nn.Linear(6, 4), nn.Linear(4, 1)

    def loss(step):
        latent = torch.randn(16, 6)
        return F.mse_loss(critic(maker(latent)), latent[:, 5:])

    assert rows(trained(nn.ModuleList([maker, critic]), loss, 3)) == []


def test_a_momentum_of_zero_may_freeze_trained_statistics():
    model = nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 1))
    model(X[0])
    model[0].momentum = 0
    assert rows(trained(model, lambda t: F.mse_loss(model(X[t]), OUTCOME[t]))) == []
