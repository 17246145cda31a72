"""Ties the workspace to the cells of a kernel."""

from IPython.core.interactiveshell import InteractiveShell

from tensorscope.jupyter import service
from tensorscope.jupyter.history import recent


def follow(shell: InteractiveShell) -> None:
    """It can be called any number of times."""
    recent.follow(shell)
    shell.events.register("post_run_cell", service.cell_ran)
