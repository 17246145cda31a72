"""Runs the standard's node tests through `ts.convert`.

python -m tests.onnx.convert.node_cases            # as they are
python -m tests.onnx.convert.node_cases --keep 1   # later inputs become weights: layers
python -m tests.onnx.convert.node_cases --keep 0   # all of them do: folding
"""

import argparse
import collections
import fnmatch
import pickle
import traceback

import numpy as np
import onnx

from tensorscope.errors import LoadError
from tests.onnx.conformance import CLOSE, RANDOM, as_torch, assert_same, cases, run
from tests.onnx.convert.converting import converted


def check(case, keep=None):
    """Assert that the converted case is right, with its inputs from `keep` on as initializers."""
    (inputs, outputs), *_ = pickle.loads(case.data)
    model, given = onnx.load_from_string(case.model), []
    for index, (formal, data) in enumerate(zip(list(model.graph.input), inputs, strict=True)):
        if keep is None or index < keep or not formal.type.HasField("tensor_type"):
            given.append(data)
            continue
        is_proto = isinstance(data, onnx.TensorProto)
        model.graph.initializer.append(
            data if is_proto else onnx.numpy_helper.from_array(np.asarray(data))
        )
        model.graph.initializer[-1].name = formal.name
    module, _ = converted(model)
    wider = (x for name, x in CLOSE.items() if fnmatch.fnmatch(case.name, name))
    atol = next(wider, case.atol)
    is_fixed = not (case.operators & RANDOM or case.name.startswith("test_training_dropout"))
    assert_same(run(module, *as_torch(given)), as_torch(outputs), case.rtol, atol, is_fixed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=int)
    parser.add_argument("-k", default="", help="only cases with this in their name")
    options, counts = parser.parse_args(), collections.Counter()
    for case in (case for case in cases() if options.k in case.name):
        try:
            check(case, options.keep)
            counts["right"] += 1
        except LoadError:
            counts["refused"] += 1
        except Exception:
            counts["wrong"] += 1
            print(f"WRONG {case.name}\n{traceback.format_exc(limit=-2)[-600:]}", flush=True)
    print(dict(counts))


if __name__ == "__main__":
    main()
