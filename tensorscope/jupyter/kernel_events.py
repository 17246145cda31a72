"""Ties the workspace and the front ends to the cells of a kernel."""

from ipykernel.kernelbase import Kernel
from IPython.core.interactiveshell import InteractiveShell

from tensorscope.jupyter import service, staleness
from tensorscope.jupyter.history import history
from tensorscope.jupyter.scheduler import scheduler


def attach(shell: InteractiveShell) -> None:
    """Follow the shell's cells from now on. Further calls do nothing."""
    if isinstance(kernel := getattr(shell, "kernel", None), Kernel):  # a terminal has none
        scheduler.install(kernel, staleness.before_users_code, service.after_cell)
    history.attach(shell)
    shell.events.register("post_run_cell", service.after_cell)
