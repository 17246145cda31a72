"""The sidebar's requests about a profile."""

import pytest

from tests.jupyter.test_sidebar_truth import _SETUP, View


@pytest.fixture
def sidebar(kernel):
    kernel.run(_SETUP)
    view = View(kernel)
    view.pick("model")
    view.ask("profile.start", inputs="x, repeats=1", backward=True)
    return view


@pytest.mark.parametrize("grouping", ["modules", "lines", "ops", "alive"])
def test_the_rows_add_up_to_the_whole_call(sidebar, grouping):
    rows = sidebar.ask("profile.rows", grouping=grouping, measure="flops", path=[])["rows"]
    assert sum(row["share"] for row in rows) == pytest.approx(1)


def test_a_profile_leaves_the_run_current_and_goes_out_of_date_itself(sidebar):
    sidebar.run()
    sidebar.ask("profile.start", inputs="x, repeats=1", backward=False)
    assert (sidebar.state["trace"]["stale"], sidebar.state["profile"]["stale"]) == ("", "")
    assert (
        "cannot be multiplied"
        in sidebar.attempt("profile.start", inputs="bad", backward=False)["error"]
    )
    assert sidebar.state["profile"]["stale"] == "The latest profile did not finish."
