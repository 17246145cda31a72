import pytest

from tests.onnx.conformance import cases, judge

PARTS = 4
AT_LEAST = 2160


@pytest.mark.parametrize("part", range(PARTS))
def test_each_case_of_the_standard_is_right_or_refused(part):
    outcomes = {case.name: judge(case) for case in cases()[part::PARTS]}
    assert {name: o.reasons for name, o in outcomes.items() if o.verdict == "wrong"} == {}
    assert sum(outcome.verdict == "right" for outcome in outcomes.values()) >= AT_LEAST // PARTS
