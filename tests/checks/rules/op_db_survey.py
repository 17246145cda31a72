"""Holds every registered rule against the samples and error inputs of torch's own test suite.

    python tests/checks/rules/op_db_survey.py [dtype ...]

Importing op_db freezes torch's backend flags, so this needs a process of its own. Run it by
path: op_db inspects the stack for each sample, which under `python -m` triples the time.
"""

import sys
import warnings
from collections import Counter

import torch
from torch.overrides import TorchFunctionMode
from torch.testing._internal.common_methods_invocations import op_db

import tensorscope as ts
from tensorscope.api.trace import run_of
from tensorscope.checks.prediction import predict
from tensorscope.checks.registry import RULES
from tensorscope.errors import UsageError
from tensorscope.tracing.ops import identify


class Judge(TorchFunctionMode):
    """Asks the rules about each call that has any, then makes the call."""

    def __init__(self):
        super().__init__()
        self.accepted = []  # (call, violations) of the calls that torch took
        self.refused = False

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        op = identify(func).name
        found = ask(func, args, kwargs) if has_rules(op) and not identify(func).cast else None
        try:
            result = func(*args, **kwargs)
        except Exception:
            self.refused = True
            raise
        if found is not None:
            self.accepted.append(((op, args, kwargs), found))
        return result


def has_rules(op):
    return op in RULES or op.removesuffix("_") in RULES


def ask(func, args, kwargs):
    """The violations, or the exception that a rule raised; None if no rule takes this form."""
    try:
        return predict(func, args, kwargs, names={})[1]
    except UsageError:
        return None
    except Exception as error:
        return error


def judge(info, sample):
    with Judge() as mode:
        try:
            info(sample.input, *sample.args, **sample.kwargs)
        except Exception:
            return mode
    mode.refused = False
    return mode


def brief(call):
    op, args, kwargs = torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda x: f"{x.dtype}{list(x.shape)}".removeprefix("torch."), call
    )
    return f"{op}{args} {kwargs or ''}".replace("'", "")[:160]


def survey_valid_samples(dtype):
    counts, ops = Counter(), set()
    for info in op_db:
        if dtype not in info.supported_dtypes("cpu"):
            continue
        for sample in info.sample_inputs("cpu", dtype):
            mode = judge(info, sample)
            if not mode.accepted and not mode.refused:
                break  # this op has no rules, and its other samples may be slow to make
            for call, found in mode.accepted:
                ops.add(call[0])
                counts["calls"] += 1
                if found:
                    counts["accused"] += 1
                    print(f"FALSE ALARM {brief(call)}: {found!r:.300}")
    print(f"valid {dtype}: {counts['accused']} of {counts['calls']} accused, in {len(ops)} ops")


def explain(info, sample):
    """The trace of an error input; None if no op raised, so that it never reached the tracer."""
    trace = ts.trace(lambda: info(sample.input, *sample.args, **sample.kwargs))
    return trace if trace.error is not None and trace.findings["step"].notna().any() else None


def survey_error_inputs():
    counts, unruled = Counter(), Counter()
    for info in op_db:
        for case in info.error_inputs("cpu") if info.error_inputs_func else ():
            counts["all"] += 1
            if (trace := explain(info, case.sample_input)) is None:
                continue
            found = trace.findings.iloc[0]
            counts["reached"] += 1
            if crashes := [x.text for x in run_of(trace).record.gaps if x.kind == "crashed"]:
                counts["crashed"] += 1
                print(f"CRASH {found.op}: {crashes}")
            counts["located"] += bool(found.op and found.file == __file__ and found.line > 0)
            if not has_rules(found.op):
                unruled[found.op] += 1
            else:
                counts["ruled"] += 1
                counts["explained"] += found.check != "unexplained"
                if found.check == "unexplained":
                    print(f"MISS {found.op}: {found.details:.200}")
    print(f"ops with no rules: {dict(unruled.most_common())}")
    print(f"error inputs: {counts['all']}")
    print(f"errors that reach the tracer: {counts['located']} of {counts['reached']} located")
    print(f"errors whose checks crashed: {counts['crashed']} of {counts['reached']} crashed")
    print(f"errors of ops with rules: {counts['explained']} of {counts['ruled']} explained")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed = torch.default_generator.manual_seed  # for absent GPUs, it formats the stack
    for name in sys.argv[1:] or ["float32"]:
        survey_valid_samples(getattr(torch, name))
    survey_error_inputs()
