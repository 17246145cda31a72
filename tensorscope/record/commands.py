"""Commands for the user to paste into a shell."""

import os
import shlex
import subprocess
import sys


def report_command(path: str | os.PathLike[str]) -> str:
    """The one that shows a saved trace. Windows' shell would take single quotes literally."""
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    return join(["tensorscope", "report", os.fspath(path)])
