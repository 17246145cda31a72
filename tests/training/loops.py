"""Small models and the loops that people write around them."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class Net(nn.Module):
    """An input with 7 in its corner gives a NaN, and one with 8 a NaN gradient."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3))
        self.gate, self.head = Gate(), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.gate(self.body(x), x[:1, :1]))


class Gate(nn.Module):
    def forward(self, h, corner):
        h = h + torch.log(h * 0 + 1 - 2 * (corner == 7))
        return h + torch.sqrt(h * 0 + (corner != 8))


BAD_LOSS, BAD_GRADIENT = 7, 8


def batches(count, poison=None):
    generator = torch.Generator().manual_seed(1)
    data = [
        (torch.randn(6, 4, generator=generator), torch.randint(3, (6,), generator=generator))
        for _ in range(count)
    ]
    for index, corner in (poison or {}).items():
        data[index][0][0, 0] = corner
    return data


def weights(model):
    return copy.deepcopy(dict(model.named_parameters()))


def same(ours, theirs):
    return all(torch.allclose(ours[x], theirs[x], 0, 0, equal_nan=True) for x in theirs)


def norm_of(parameters):
    return math.hypot(*(x.grad.double().norm() for x in parameters if x.grad is not None))


def plain(model, data):
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for x, y in data:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


def accumulating(model, data):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    batch = torch.empty(6, 4)
    for index, (x, y) in enumerate(data):
        (nn.CrossEntropyLoss()(model(batch.copy_(x)), y) / 2).backward()
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()


def autocast(model, data):
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for x, y in data:
        with torch.autocast("cpu", torch.bfloat16):
            loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def clipping(model, data):
    optimizer = torch.optim.RMSprop(model.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    for x, y in data:
        penalty = sum(weight.square().sum() for weight in model.head.parameters())
        torch.autograd.backward(F.cross_entropy(model(x), y) + 0.01 * penalty)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        schedule.step()
        model.zero_grad()


def two_optimizers(model, data):
    optimizers = [torch.optim.SGD(part.parameters(), 0.1) for part in (model.head, model.body)]
    for x, y in data:
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()
        for optimizer in optimizers:
            optimizer.step()


def closures(model, data):
    optimizer = torch.optim.LBFGS(model.parameters(), 0.05, max_iter=3)
    for x, y in data:

        def closure(x=x, y=y):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            return loss

        optimizer.step(closure)


def in_pieces(model, data):
    """The root is never called, the middle is checkpointed, and it evaluates as it goes."""
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, y in data:
        with torch.no_grad():
            model.body(x)
        h = checkpoint(model.gate, model.body(x), x[:1, :1], use_reentrant=False)
        F.cross_entropy(model.head(F.dropout(h, 0.2)), y).backward()
        optimizer.step()
        optimizer.zero_grad()


def scaling(model, data, scale=2.0**10, fused=False, **options):
    optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=scale, **options)
    for x, y in data:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return scaler


UNSCALED = (plain, accumulating, autocast, clipping, two_optimizers, closures, in_pieces)
