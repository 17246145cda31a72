"""Asks the installed onnxruntime whether it would load a file.

It is asked in another process: loading folds constants, which can abort or take any time, and it
copies the weights.
"""

import os
import re
import subprocess
import sys

from tensorscope.comparison.backends.onnx_errors import readable_message
from tensorscope.onnx.reader.sources import OnnxSource
from tensorscope.record.notation import shortened

_SECONDS = 20
_LARGE = 1 << 28  # bytes of weights, from which optimising them is too slow to do in passing
_KILLED = -9  # as for want of memory
# Its arguments are a path, or "" for a model on stdin, and whether to try without optimising first.
_SCRIPT = """
import sys
import onnxruntime as ort

model = sys.argv[1] or sys.stdin.buffer.read()
options, levels = ort.SessionOptions(), ort.GraphOptimizationLevel
options.log_severity_level, options.intra_op_num_threads = 4, 1
options.add_session_config_entry("session.disable_prepacking", "1")
for level in [levels.ORT_DISABLE_ALL] * int(sys.argv[2]) + [levels.ORT_ENABLE_ALL]:
    options.graph_optimization_level = level
    try:
        ort.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=False)
        sys.exit()
    except Exception as error:
        reason = str(error) or repr(error)
sys.stdout.buffer.write(f"{ort.__version__} {reason}".encode(errors="replace"))
"""


def refusal_note(source: OnnxSource, weight_bytes: int) -> str:
    """A sentence with onnxruntime's reason, or "" if it takes the file."""
    path, contents = ("", source) if isinstance(source, bytes) else (source, b"")
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-c", _SCRIPT, path, str(int(weight_bytes > _LARGE))],
            input=contents,
            capture_output=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, sys.path)))},
            timeout=_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return f"The installed onnxruntime had not loaded this file after {_SECONDS} s."
    if child.returncode in (1, _KILLED):
        last = "".join(child.stderr.decode(errors="replace").splitlines()[-1:]) or "it was killed"
        return f"The installed onnxruntime could not be tried on this file: {_clause(last)}."
    if child.returncode:
        return "The installed onnxruntime crashes its process when it loads this file on the CPU."
    if not child.stdout:
        return ""
    version, _, message = child.stdout.decode().partition(" ")
    reason = re.sub(r"^Load model from .*? failed: ?", "", readable_message(message))
    return f"The installed onnxruntime {version} refuses this file on the CPU: {_clause(reason)}."


def _clause(message: str) -> str:
    return shortened(" ".join(message.replace("`", "'").split()), 600).rstrip(".")
