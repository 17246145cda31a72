"""Every registered rule against torch's op_db. The script beside this file does the work."""

import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def survey():
    command = [sys.executable, Path(__file__).with_name("op_db_survey.py")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    print(result.stdout)
    return result.stdout


def figures(survey, outcome):
    return map(int, re.search(rf"(\d+) of (\d+) {outcome}", survey).groups())


def test_no_valid_sample_is_accused(survey):
    accused, calls = figures(survey, "accused")
    assert calls > 10_000
    assert accused == 0, survey


def test_nine_in_ten_errors_get_a_specific_rule(survey):
    explained, errors = figures(survey, "explained")
    assert errors > 300
    assert explained >= 0.9 * errors, survey


def test_every_error_that_reaches_the_tracer_is_located(survey):
    located, errors = figures(survey, "located")
    assert errors > 400
    assert located == errors, survey


def test_no_check_crashes_on_an_error(survey):
    crashed, errors = figures(survey, "crashed")
    assert errors > 400
    assert crashed == 0, survey
