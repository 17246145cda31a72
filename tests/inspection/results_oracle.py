"""What each line really gave, as a Python trace function sees it in a run with no tracer."""

import ast
import collections
import functools
import linecache
import math
import sys

import torch

from tensorscope.inspection.source.op_results import UNKNOWN
from tensorscope.record.steps import Value


@functools.cache
def _assignments(file):
    """By line, the assignment that covers it, unless another statement shares one of its lines."""
    statements = [
        x for x in ast.walk(ast.parse("".join(linecache.getlines(file)))) if isinstance(x, ast.stmt)
    ]
    starts = collections.Counter(x.lineno for x in statements)
    kinds = (ast.Assign, ast.AugAssign, ast.AnnAssign)
    chosen = (x for x in statements if isinstance(x, kinds) and starts[x.lineno] == 1)
    return {line: x for x in chosen for line in range(x.lineno, x.end_lineno + 1)}


def _outline(value, depth=0):
    if isinstance(value, torch.Tensor) and torch._C._functorch.is_batchedtensor(value):
        return ...
    if isinstance(value, torch.Tensor):
        finite = value.detach().double().nan_to_num(-math.inf, -math.inf, -math.inf)
        return tuple(value.shape), value.dtype, finite.max().item() if value.numel() else -math.inf
    if isinstance(value, tuple | list | dict) and depth < 4:
        members = value.values() if isinstance(value, dict) else value
        return [_outline(x, depth + 1) for x in members]
    return None


def _held(target, variables):
    if isinstance(target, ast.Tuple):
        return [_held(x, variables) for x in target.elts]
    return _outline(variables.get(target.id)) if isinstance(target, ast.Name) else ...


def true_results(function, *args, files):
    """By file and last line, what each assignment and each return of these files gave."""
    found = collections.defaultdict(list)

    def enter(frame, event, _):
        file = frame.f_code.co_filename
        if file not in files or frame.f_code.co_name.endswith(("comp>", "<genexpr>", "<lambda>")):
            return None
        running, raised = None, False

        def follow(frame, event, value):
            nonlocal running, raised
            now = _assignments(file).get(frame.f_lineno)
            if event == "exception":
                running, raised = None, True
                return follow
            if running and (now is not running or event == "return"):
                target = getattr(running, "target", None) or running.targets[0]
                found[file, running.end_lineno].append(_held(target, frame.f_locals))
            if event == "return" and now is None and not raised:
                found[file, frame.f_lineno, "return"].append(_outline(value))
            running, raised = now, False
            return follow

        return follow

    before = sys.gettrace()
    sys.settrace(enter)
    try:
        function(*args)
    finally:
        sys.settrace(before)
    return found


def agrees(result, truth):
    """Whether all that a result claims is so."""
    if result is None or result is UNKNOWN or truth is ...:
        return True
    if isinstance(result, Value):
        if not isinstance(truth, tuple) or truth[:2] != (tuple(result.shape), result.dtype):
            return False
        largest = result.repeatable.max if result.repeatable else math.nan
        return math.isnan(largest) or math.isclose(largest, truth[2], rel_tol=1e-3, abs_tol=1e-5)
    if not isinstance(result, tuple | dict):
        return not isinstance(truth, tuple)
    members = list(result.values() if isinstance(result, dict) else result)
    if not isinstance(truth, list):
        return not members
    return len(members) == len(truth) and all(map(agrees, members, truth))


def false_hints(listing, truths):
    """The lines with a hint that no call of theirs bears out, and the number that were checked."""
    false, checked = [], 0
    for file in listing.files:
        for line in file.in_order():
            for hint in (x for x in line.hints if x.node is x.statement.value and not x.is_lambda):
                node = hint.statement.node
                keys = [(file.name, line.number)]
                if isinstance(node, ast.Return):
                    keys = [(file.name, n, "return") for n in range(node.lineno, line.number + 1)]
                if known := [x for key in keys for x in truths.get(key, [])]:
                    checked += 1
                    if not all(any(agrees(x, truth) for truth in known) for x in hint.results):
                        false.append(f"{file.label}:{line.number} {line.text}  # {line.shapes}")
    return false, checked
