"""Asks the installed onnxruntime whether it would load a file."""

import re

import onnxruntime as ort

from tensorscope.comparison.backends.onnx_errors import readable_error
from tensorscope.comparison.backends.onnx_node_runner import session
from tensorscope.onnx.reader.sources import OnnxSource
from tensorscope.record.exceptions import message_of
from tensorscope.record.notation import shortened


def refusal_note(source: OnnxSource) -> str:
    """A sentence with onnxruntime's reason, or "" if it takes the file."""
    # Unoptimised, it copies no external weight. Its optimiser may drop a node that it refuses.
    for optimised in (False, True):
        try:
            session(source, optimised)
            return ""
        except Exception as error:  # of many types, from C++
            reason = " ".join(message_of(readable_error(error)).replace("`", "'").split())
    reason = shortened(re.sub(r"^Load model from .*? failed: ?", "", reason), 600).rstrip(".")
    return f"The installed onnxruntime {ort.__version__} refuses this file on the CPU: {reason}."
