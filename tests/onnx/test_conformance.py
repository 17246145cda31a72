import re

import ml_dtypes
import numpy as np
import pytest

from tests.onnx.conformance import cases, judge

PARTS = 4
AT_LEAST = 2160


def is_oracles_choice(name):
    """Out of range a cast is undefined. These cases expect what the installed ml_dtypes does, and
    its older releases wrap where the newer ones give 0, as we do."""
    with np.errstate(invalid="ignore"):
        wraps = np.float32([-1]).astype(ml_dtypes.uint4).item() != 0
    return wraps and re.match(r"test_cast(like)?_FLOAT(16)?_to_U?INT[24]", name)


@pytest.mark.parametrize("part", range(PARTS))
def test_each_case_of_the_standard_is_right_or_refused(part):
    outcomes = {case.name: judge(case) for case in cases()[part::PARTS]}
    wrong = {name: o.reasons for name, o in outcomes.items() if o.verdict == "wrong"}
    undefined = set(filter(is_oracles_choice, wrong))
    assert {name: wrong[name] for name in wrong.keys() - undefined} == {}
    right = sum(outcome.verdict == "right" for outcome in outcomes.values())
    assert right + len(undefined) >= AT_LEAST // PARTS
