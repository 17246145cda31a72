import pytest

import tensorscope as ts


@pytest.fixture
def profiled():
    """With one round of timings, for tests that read none."""

    def profile(model, *args, **options):
        return ts.load(model).profile(*args, repeats=1, **options)

    return profile
