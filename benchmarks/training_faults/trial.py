"""Runs one script, and compares what the watch says with what was planted."""

import contextlib
import hashlib
import io
import linecache
import random
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import nn

import tensorscope as ts
from benchmarks.training_faults.workload import Fault, Script, Workload

TOP_ROWS = 2  # a fault is named only if it is this near the top of the findings


@dataclass(frozen=True)
class Trial:
    findings: pd.DataFrame
    report: str
    iterations: int
    is_ok: bool  # whether `assert_ok` passes
    weights: str  # a digest, for a healthy run

    def row_naming(self, fault: Fault) -> pd.Series | None:
        top = self.findings.head(TOP_ROWS)
        return next((row for _, row in top.iterrows() if row.check == fault.code), None)


def seeded_script(workload: Workload, fault: str | None) -> Script:
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    return workload.build(fault)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        yield


def digest(model: nn.Module) -> str:
    """Of every bit of the parameters and the buffers."""
    hashed = hashlib.sha256()
    for tensor in model.state_dict().values():
        hashed.update(tensor.flatten().view(torch.uint8).numpy())
    return hashed.hexdigest()


def unwatched_weights(workload: Workload) -> str:
    with quietly():
        model, train = seeded_script(workload, None)
        train()
    return digest(model)


def watched(workload: Workload, fault: str | None) -> Trial:
    """A planted fault may end the script with an exception, which the watch should explain."""
    expected = () if fault is None else (RuntimeError, ValueError, FloatingPointError)
    with quietly():
        model, train = seeded_script(workload, fault)
        with contextlib.suppress(*expected), ts.load(model).watch() as watch:
            train()
    try:
        watch.assert_ok()
        is_ok = True
    except AssertionError:
        is_ok = False
    weights = digest(model) if fault is None else ""
    return Trial(watch.findings, watch.report(), len(watch.history), is_ok, weights)


def blames_line(row: pd.Series, fault: Fault) -> bool:
    """Whether the user's line in a finding is one that is marked with the fault's name."""
    if pd.isna(row.user_line):
        return False
    marks = linecache.getline(row.user_file, int(row.user_line)).partition("# fault:")[2]
    return fault.name in marks.replace(",", " ").split()


def names_module(row: pd.Series, module: str) -> bool:
    return any(module in x for x in (row.module, row.details, row.cause) if isinstance(x, str))
