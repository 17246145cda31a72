"""A loop round one function, for tables of cases."""

import torch

import tensorscope as ts


def trained(model, loss_at, steps=6, parameters=None, after=None, rate=0.01):
    """The findings of a watched loop, whose loss at each step is `loss_at(step)`."""
    optimizer = torch.optim.SGD(parameters or model.parameters(), rate)
    with ts.load(model).watch() as watch:
        for step in range(steps):
            loss = loss_at(step)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if after:
            after()
    return watch.findings


def rows(findings):
    return [f"{x.check} {x.op}" for x in findings.itertuples()]
