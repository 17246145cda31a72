"""Functions of a (2, 4) tensor. After `#>` stands a line's hint, with `f` for float32.

A line without one must have none, unless it is in a part that the cases share.
"""

# ruff: noqa
# fmt: off

import contextlib
import functools

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)

    def forward(self, x):
        y = self.layer(x)
        self.size = y.norm()
        return y


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = x * 2
        ctx.peak = y.max()
        return y


block, lstm, stack = Block(), nn.LSTM(4, 5), nn.Sequential(Block(), nn.Linear(3, 7))


def row_means(x):
    means = x.mean(1)
    means.sum()
    return means


def corners(x):
    return x[0], x.sum()


def widened(x):
    for _ in range(2):
        x = x.unsqueeze(0)
    return x


def positives(x):
    return (x > 0).sum().item()


def stashes(x):
    block.kept = x.sum()
    return x


def either(x, first):
    a, b = x.sum(0), x.sum(1)
    if first:
        return a
    return b


def swapped(x, swap):
    a, b = x.sum(0), x.sum(1)
    if swap:
        a = b
    return a


def extended(x, more):
    outputs = (x.relu(),)
    if more:
        outputs += (x,)
    return outputs


def last_part(x):
    for part in x.split(1):
        if part.sum() < 20:
            part = part.flatten()
    return part


def refuses(x):
    y = x.flatten()
    if y.ndim == 1:
        raise ValueError
    return y


def rows(x):
    yield x[0]
    yield x[:, 0]


@torch.no_grad()
def frozen(x):
    y = x.T
    x.sum()
    return y


def case_modules(x):
    y = block(x)                                #> (2, 3) f
    z = stack(x)                                #> (2, 7) f
    out, (h, c) = lstm(x)                       #> out: (2, 5) f, h, c: (1, 5) f
    both = lstm(x)                              #> [(2, 5) f, [2 × (1, 5) f]]
    state = both[1][-1]                         #> (1, 5) f
    out, _ = lstm(x)                            #> out: (2, 5) f
    same = nn.Identity()(x)                     #> (2, 4) f
    return {"y": y, "z": None}                  #> y: (2, 3) f, z: None


def case_functions(x):
    y = row_means(x)                            #> (2,) f
    a, b = corners(x)                           #> a: (4,) f, b: () f
    n = positives(x)
    t = frozen(x)                               #> (4, 2) f
    c = checkpoint(block, x, use_reentrant=False)   #> (2, 3) f
    s = Scaled.apply(x)                         #> (2, 4) f
    u = stashes(x)                              #> (2, 4) f
    w = widened(x)                              #> (1, 1, 2, 4) f


def case_what_cannot_be_told_has_no_hint(x):
    b = either(x, True)
    c = swapped(x, True)
    outputs = extended(x, True)
    part = last_part(x)
    d = torch.vmap(lambda row: x @ row)
    e = torch.vmap(row_means)(x[None])
    f = max(x.sum(), x.mean())
    g = list(rows(x))
    h = torch.distributions.Normal(x, 1.0)
    try:
        i = refuses(x)
    except ValueError:
        pass


def case_what_a_later_op_takes_is_known(x):
    a = swapped(x, True)                        #> (2,) f
    b = either(x, False)                        #> (2,) f
    e = torch.vmap(row_means)(x[None])          #> (1, 2) f
    q, k = map(torch.t, (x, x[:1]))             #> q: (4, 2) f, k: (4, 1) f
    r = a                                       #> (2,) f
    return (a.sum() + torch.sum(b), 1 - e, k.T @ q)     #> [() f, (1, 2) f, (1, 2) f]


def case_layout(x):
    y = (
        x.transpose(0, 1)                       #> (4, 2) f
        .reshape(-1)                            #> (8,) f
        .long()
    )                                           #> (8,) int64
    z = torch.cat([
        block(x),                               #> (2, 3) f
        x.relu(),                               #> (2, 4) f
    ], 1)                                       #> (2, 7) f
    a = x + 1; é = a.flatten()                  #> a: (2, 4) f; é: (8,) f
    if x.ndim == 2: b = x[0]                    #> (4,) f


def case_loops(x):
    y = x                                       #> (2, 4) f
    for _ in range(5):
        y = torch.cat([y, x])                   #> (4…12, 4) f · 5 calls
    for part in (x, x[0]):                      #> [(2, 4) f, (4,) f]
        total = part.sum(0)                     #> (4,) f | () f · 2 calls
    for _ in range(3):
        m = row_means(x)                        #> (2,) f · 3 calls
    while (y.sum() != 0) & (len(y) > 8):        #> () bool · 3 calls
        y = y[2:]                               #> (10, 4) f | (8, 4) f · 2 calls


def case_loops_that_cannot_be_told_apart(x):
    for _ in range(2):
        x = widened(x)                          #> (1, 1, 1, 1, 2, 4) f at its last call
    parts = [x, x]                              #> [2 × (1, 1, 1, 1, 2, 4) f]
    for _ in range(2):
        parts = [t[0] for t in parts]


def case_comprehensions(x):
    sums = [x.sum(axis) for axis in (0, 1)]     #> [(4,) f, (2,) f]
    same = [block(x) for _ in range(3)]         #> [3 × (2, 3) f]
    total = sum(t.mean(0) for t in (x, x))      #> (4,) f
    a, b = (t.flatten() for t in (x, x[:1]))    #> a: (8,) f, b: (4,) f
    stacked = torch.stack([t * 2 for t in x])   #> (2, 4) f
    cast = lambda t: t.long()                   #> lambda: (2, 4) int64
    y = cast(x).sum(1)                          #> (2,) int64
    z = functools.reduce(torch.matmul, [x, x.T, x[:, :1]])  #> (2, 1) f


def case_in_place(x):
    x = x.clone()                               #> (2, 4) f
    x += 1                                      #> (2, 4) f
    x[0] = 0                                    #> x: (2, 4) f
    x.mul_(2).unsqueeze_(0)                     #> (1, 2, 4) f
    kept = {}
    kept["x"] = x[0]                            #> (2, 4) f
    outs = []
    outs.append(x.sum())                        #> () f
    return x                                    #> (1, 2, 4) f


def case_tests_and_tuples(x):
    if x.abs().sum() > 0:                       #> () bool
        y = x.T if x.ndim == 2 else x.sum()     #> (4, 2) f
    else:
        y = x.flatten()
    size = x.sum().item()
    chosen = {1: x.sum(0), 0: x.sum(1)}[0]      #> (2,) f
    top = x.max(1)                              #> [(2,) f, (2,) int64]
    where = x.max(0).indices                    #> (4,) int64
    (whole,) = x.split(9)                       #> whole: (2, 4) f
    first, second = x                           #> first, second: (4,) f
    p = F.sigmoid(x)                            #> (2, 4) f
    lp = torch.distributions.Normal(x, 1.0).log_prob(x[0])  #> (2, 4) f
    bad = (x * 0) / 0                           #> (2, 4) f · NaN


def turn(x):
    x.t_()


def wrapped(x):
    return [x]


def wrapped_in_a_branch(x):
    y = x + 1
    if y.ndim:
        y = wrapped(y)
    return y


def masked(x, mask):
    if mask is None:
        return x
    return x * mask[None, None]


def refuses(x):
    y = x + 1
    if y.ndim == 2:
        raise ValueError
    return y


def case_tuples_of_one_tensor(x):
    rows = torch.where(x[0] > 2)  #> [(2,) int64]
    rows = x[0].nonzero(as_tuple=True)  #> [(4,) int64]
    rows = x[0].nonzero()  #> (4, 1) int64
    sums = torch._foreach_add([x], 1)  #> [(2, 4) f]
    leaf = x.clone().requires_grad_()  #> (2, 4) f
    slopes = torch.autograd.grad(leaf.sum(), leaf)  #> [(2, 4) f]
    leaf.sum().backward()
    slope = leaf.grad  #> (2, 4) f
    found = x.sum() in [x.min(), x.max()]


def case_ops_behind_a_dispatch_on_a_flag(x):
    pooled = F.max_pool1d(x, 2)  #> (2, 2) f
    values, counts = torch.unique(x, return_counts=True)  #> values: (8,) f, counts: (8,) int64


def case_writes_under_another_name(x):
    y = x + 1  #> (2, 4) f
    turn(y)
    z = y  #> (4, 2) f
    out = torch.empty(0)  #> (0,) f
    torch.add(x, 1, out=out)  #> (2, 4) f
    return out  #> (2, 4) f


def case_lists_that_change_unseen(x):
    skips = [x[0], x.sum()]  #> [(4,) f, () f]
    top = skips.pop() + 1  #> () f
    last = skips[-1]  #> (4,) f
    last.sum()  #> () f
    pair = [x[0], x.sum()]  #> [(4,) f, () f]
    same = pair  #> [(4,) f, () f]
    same.reverse()
    first = pair[0]


def case_variables_that_are_rebound_unseen(x):
    def rebind():
        nonlocal y
        y = y.T  #> (4, 2) f
    y = x + 1  #> (2, 4) f
    rebind()
    z = y
    w = wrapped_in_a_branch(x)


def case_calls_that_run_no_op(x):
    masks = (x[0], None)  #> [(4,) f, None]
    each = [masked(x, mask) for mask in masks]
    for mask in masks:
        y = masked(x, mask)  #> (1, 2, 4) f
    z = y  #> (2, 4) f
    z.sum()  #> () f


def case_an_assignment_that_raised(x):
    y = x[0]  #> (4,) f
    with contextlib.suppress(ValueError):
        y = refuses(x)
    return y + 1  #> (4,) f


def case_a_lookup_in_a_loop_of_one_op(x):
    for batch in x.split([3, 1], 1):  #> [(2, 3) f, (2, 1) f]
        inputs = batch  #> (2, 3) f | (2, 1) f · 2 calls
        y = inputs + 1  #> (2, 3) f | (2, 1) f · 2 calls
    row = x[0]  #> (4,) f
    size = len(x[1])
    y = row + size  #> (4,) f
