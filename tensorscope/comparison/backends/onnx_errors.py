"""Takes the C++ out of onnxruntime's error messages."""

import re

from tensorscope.record.exceptions import message_of

_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : "
    r"|Non-zero status code returned while running \w+ node\. Name:'(?P<node>.*?)' Status Message: "
    r"|\S+\.(?:cc|cpp|h):\d+ (?:[^()]*?::[^()]*?\(.*?\)(?: const)?(?: \[with .*?\])? |[\w()]+ )"
)


def readable_error(error: Exception, node: str = "") -> Exception:
    """The error with only what it says of the model, after the name of the node that raised it."""
    error.args = (readable_message(message_of(error), node),)
    return error.with_traceback(None)


def readable_message(message: str, node: str = "") -> str:
    node = node or next((x["node"] for x in _NOISE.finditer(message) if x["node"]), "")
    message = re.sub(r"^.*? was false\. (?=\S)", "", _NOISE.sub("", message)).strip()
    return f"In node {node}: {message}" if node else message
