"""Puts the modules of torch's own test suite through every trial.

    python -m tests.architectures.module_db_survey [--whole] [name ...]

Importing module_db freezes torch's backend flags, so this needs a process of its own.
"""

import argparse
import gc
import math
import traceback
import warnings
from collections import Counter

import torch
from torch.nn.modules.lazy import LazyModuleMixin
from torch.testing._internal.common_modules import module_db

import tensorscope as ts
from tests.architectures.trials import TRIALS, Case

MAX_SAMPLES = 16  # of one module; a few have thousands


def cases(entry):
    for training in (False, True) if entry.train_and_eval_differ else (False,):
        torch.manual_seed(0)
        samples = entry.module_inputs_func(
            entry, device="cpu", dtype=torch.float32, requires_grad=True, training=training
        )
        for sample in samples:
            if (call := sample.forward_input) is not None:
                made = sample.constructor_input
                module = entry.module_cls(*made.args, **made.kwargs).float().train(training)
                if isinstance(module, LazyModuleMixin):  # first calls are in test_habits.py
                    module(*call.args, **call.kwargs)
                yield sample.desc, Case(module, call.args, call.kwargs)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--whole", action="store_true", help="more than one sample per module")
    parser.add_argument("names", nargs="*")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", ts.TensorscopeWarning)
    gc.freeze()
    counts = Counter()
    for entry in module_db:
        if options.names and entry.module_cls.__name__ not in options.names:
            continue
        counts["modules"] += 1
        samples = list(cases(entry))
        spread = samples[:: math.ceil(len(samples) / MAX_SAMPLES)]
        for label, case in spread if options.whole else samples[-1:]:
            counts["samples"] += 1
            for trial in TRIALS:
                try:
                    trial(case)
                    counts["passed"] += 1
                except Exception:
                    counts["failed"] += 1
                    print(f"FAILED {entry.name} {label} {trial.__name__}", traceback.format_exc(-2))
    print(", ".join(f"{count} {what}" for what, count in counts.items()))
    return bool(counts["failed"])


if __name__ == "__main__":
    raise SystemExit(main())
