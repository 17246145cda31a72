"""Runs the node tests of the ONNX standard. Each is right, close, refused by name, or wrong.

python -m tests.onnx.conformance               # all of them
python -m tests.onnx.conformance Conv MaxPool  # the cases with one of these operators
"""

import argparse
import collections
import contextlib
import fnmatch
import functools
import os
import pickle
import tempfile
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import torch

import tensorscope as ts
from tensorscope.api.trace import run_of
from tensorscope.errors import LoadError, UnsupportedError
from tensorscope.onnx.model_file import read_model
from tensorscope.onnx.reader.weights import to_torch
from tensorscope.onnx.runtime.generated_model import build

CACHE = Path(__file__).parents[2] / ".pytest_cache" / f"onnx-{onnx.__version__}-cases.pickle"
VERDICTS = ("right", "close", "refused", "wrong")
RANDOM = {"Bernoulli", "Multinomial"} | {
    f"Random{kind}{like}" for kind in ("Normal", "Uniform") for like in ("", "Like")
}
# These miss their own tolerance by rounding. They must meet the one here, and never count as right.
CLOSE = {
    "test_dft_inverse*": 2e-7,  # the expected values have this much noise where the answer is 0
    "test_geglu*_expanded": 5e-7,  # F.gelu at -4
    # One unit in the last place: the file rounds to float16 after each of its nodes.
    "test_attention_4d_causal_fp16_expanded": 5e-4,
}


@dataclass(frozen=True)
class Case:
    name: str
    operators: frozenset
    model: bytes
    data: bytes  # pickled, so that choosing a few cases is quick
    rtol: float
    atol: float


@dataclass(frozen=True)
class Outcome:
    verdict: str  # one of VERDICTS
    reasons: tuple = ()


@functools.cache
def cases():
    if not CACHE.exists():
        from onnx.backend.test.case.node import collect_testcases

        with warnings.catch_warnings(action="ignore"):
            collected = collect_testcases()
        rows = [
            (
                case.name,
                frozenset(node.op_type for node in case.model.graph.node),
                case.model.SerializeToString(),
                pickle.dumps(case.data_sets),
                case.rtol,
                case.atol,
            )
            for case in collected
        ]
        CACHE.parent.mkdir(exist_ok=True)
        partial = CACHE.with_suffix(f".{os.getpid()}")
        partial.write_bytes(pickle.dumps(rows))
        partial.replace(CACHE)
    return [Case(*row) for row in pickle.loads(CACHE.read_bytes())]


@contextlib.contextmanager
def saved(model):
    """The path of a model that is given as a proto or its bytes."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        path.write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
        yield path


def generate(model):
    with saved(model) as path:
        return build(read_model(path))


def as_torch(data):
    if data is None:
        return None
    if isinstance(data, list | tuple):
        return [as_torch(item) for item in data]
    return to_torch(ir.tensor(data if isinstance(data, onnx.TensorProto) else np.asarray(data)))


def run(module, /, *args, **kwargs):
    """A tensor that is made without naming a device lands on meta here, and so fails the case."""
    with torch.device("meta"):
        return list(module(*args, **kwargs))


def assert_same(actual, expected, rtol, atol, values=True):
    """Dtypes and shapes are equal, integers are equal, and floats are close."""
    if not isinstance(expected, torch.Tensor):
        assert type(actual) is type(expected), f"{type(actual)} in place of {type(expected)}"
        for pair in zip(actual or (), expected or (), strict=True):
            assert_same(*pair, rtol, atol, values)
        return
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), (
        f"{actual.dtype} {tuple(actual.shape)} in place of {expected.dtype} {tuple(expected.shape)}"
    )
    if values and expected.is_floating_point():
        if expected.dtype == torch.bfloat16:
            rtol = max(rtol, 2**-6)  # as onnx's own runner allows
        actual, expected = actual.detach().double(), expected.double()
        torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)
    elif values:
        np.testing.assert_array_equal(actual.numpy(), expected.numpy())


def judge(case):
    outcome = _judge(case, case.atol)
    for pattern, atol in CLOSE.items():
        if outcome.verdict == "wrong" and fnmatch.fnmatch(case.name, pattern):
            outcome = Outcome("close") if _judge(case, atol).verdict == "right" else outcome
    return outcome


def _judge(case, atol):
    values = not (case.operators & RANDOM or _drops_at_random(case))
    try:
        with saved(case.model) as path:
            scope = ts.load(path)
            module = scope.model  # refuses strings by name, before `as_torch` meets them
            for inputs, outputs in pickle.loads(case.data):
                given, expected = as_torch(inputs), as_torch(outputs)
                trace = scope.run(*given)
                assert_same(list(trace.output), expected, case.rtol, atol, values)
                assert not trace.findings.check.isin(["onnx-type", "onnx-shape"]).any()
                assert not run_of(trace).record.gaps, trace.notes
                assert_same(given, as_torch(inputs), 0, 0)  # no operator writes to its input
                assert_same(run(module, *given), expected, case.rtol, atol, values)
    except UnsupportedError as error:
        return Outcome("refused", tuple(error.nodes))
    except LoadError as error:
        return Outcome("refused", (str(error),))
    except Exception as error:
        return Outcome("wrong", ("".join(traceback.format_exception(error, limit=-2)),))
    return Outcome("right")


def _drops_at_random(case):
    return case.name.startswith("test_training_dropout") and "zero_ratio" not in case.name


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", nargs="*")
    parser.add_argument("-k", default="", help="only cases with this in their name")
    parser.add_argument("--source", action="store_true", help="print the generated code")
    options = parser.parse_args()
    counts, blockers = collections.Counter(), collections.Counter()
    for case in cases():
        if options.k not in case.name:
            continue
        if options.operators and case.operators.isdisjoint(options.operators):
            continue
        outcome = judge(case)
        counts[outcome.verdict] += 1
        if outcome.verdict == "wrong":
            print(f"WRONG {case.name}\n{outcome.reasons[0][-700:]}")
        else:
            blockers.update(outcome.reasons)
        if options.source and outcome.verdict == "right":
            print(f"# {case.name}\n{generate(case.model).source}")
    for reason, count in blockers.most_common(40):
        print(f"{count:5} need {reason}")
    print(", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS))


if __name__ == "__main__":
    main()
