"""Reads the command line. Nothing here imports torch, so help and usage errors are instant."""

import argparse
import errno
import io
import itertools
import os
import re
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn, cast

from tensorscope.cli.console import UNUSABLE, say
from tensorscope.errors import TensorscopeError, UsageError
from tensorscope.loading.hub import is_hub_source

FAILURES = "tensorscope-failures"
_CLOSED_PIPE = 141  # a shell's status for SIGPIPE, which Windows does not have
_LOCAL_RANK = re.compile(r"--local[_-]rank=\d+")

_STATUSES = """\
exit status:
  0  the run was fully checked, and no finding is an error
  1  a finding is an error, or the model raised
  2  the command could not do its job
  3  no error was found, but the run was not fully checked
A script keeps its own status, which is 1 if a NaN or inf stops it."""
_RUN_USAGE = """\
%(prog)s [--out DIR] [--keep-going] [--keep-batch] (SCRIPT | -m MODULE) [ARG ...]
       %(prog)s [--out DIR] [--device DEVICE] [--trust] MODEL [[NAME=]INPUT ...]"""
_RUN = """\
Run a script as Python would, say what keeps its model from learning, and explain and
save its first exception or non-finite loss or gradient. Or trace one call of a model
file and print the findings.

  tensorscope run train.py --epochs 3
  torchrun --nproc-per-node 8 -m tensorscope run train.py
  deepspeed --module tensorscope run train.py
  tensorscope run model.onnx ids.npy mask=mask.npy
  tensorscope run hf:distilbert/distilgpt2 "some text\""""


class _Parser(argparse.ArgumentParser):
    """Raises a `UsageError` for a mistake, instead of exiting."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help.")


def main(argv: Sequence[str] | None = None) -> int:
    try:
        options = _parsed(sys.argv[1:] if argv is None else argv)
        if options.command == "script":
            from tensorscope.cli.scripts import Script

            script = Script(options)
        else:
            from tensorscope.cli import commands

            # A report quotes the user's names, which the terminal may be unable to encode.
            cast(io.TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")
            status: int = getattr(commands, options.command)(options)
            sys.stdout.flush()
            return status
    except TensorscopeError as error:
        say(str(error).replace("trust=True", "--trust"))
        return UNUSABLE
    except OSError as error:
        if not _is_closed_pipe(error):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _CLOSED_PIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    script.run()  # whatever this raises is the script's own
    return 0


def _is_closed_pipe(error: OSError) -> bool:
    """As in `| head`. Windows calls a write to one an invalid argument."""
    is_invalid = sys.platform == "win32" and error.errno == errno.EINVAL and not error.filename
    return is_invalid or isinstance(error, BrokenPipeError)


def _parsed(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(
        "tensorscope",
        description="Find what is wrong in a PyTorch or ONNX model, where, and why.",
        epilog=_STATUSES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=version("tensorscope"))
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str, text: str, usage: str | None = None) -> _Parser:
        return commands.add_parser(
            name,
            help=summary,
            description=text,
            usage=usage,
            epilog=_STATUSES,
            formatter_class=parser.formatter_class,
            allow_abbrev=False,
        )

    run = command("run", "watch a script, or trace a model file", _RUN, _RUN_USAGE)
    run.add_argument("--out", metavar="DIR", help=f"save here (for a script: {FAILURES})")
    run.add_argument("--keep-going", action="store_true", help="let a script run on after a NaN")
    run.add_argument(
        "--keep-batch", action="store_true", help="save a script's failing batch with its trace"
    )
    run.add_argument("-m", dest="module", action="store_true", help="run a module, as python -m")
    run.add_argument("--device", help="where a model runs, such as cuda:0 or auto")
    run.add_argument(
        "--trust", action="store_true", help="allow TorchScript, pickles and other code"
    )
    run.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)

    text = "Print a saved trace, or what the latest job saved in a directory, its ranks merged."
    report = command("report", "show a saved trace", text)
    report.add_argument("path", metavar="FILE_OR_DIRECTORY")
    report.add_argument("--html", metavar="PAGE", help="write one page that works offline instead")

    text = "Write DIR/model.py, with the class Model, and DIR/weights.safetensors."
    convert = command("convert", "write an ONNX file as PyTorch code", text)
    convert.add_argument("path", metavar="MODEL")
    convert.add_argument("folder", metavar="DIR")

    # DeepSpeed's launcher and torch.distributed.launch put this before all other arguments.
    launchers = list(itertools.takewhile(_LOCAL_RANK.fullmatch, argv))
    options = parser.parse_args(argv[len(launchers) :])
    return _for_its_target(run, options, launchers) if options.command == "run" else options


def _for_its_target(
    run: _Parser, options: argparse.Namespace, launchers: list[str]
) -> argparse.Namespace:
    """What follows a script is the script's. What follows a model may still be an option."""
    words = options.words = options.words[options.words[:1] == ["--"] :]
    if not words:
        run.error("give a script, a module or a model")
    if options.module or not _is_model(words[0]):
        if options.device or options.trust:
            run.error("--device and --trust are for a model file, and a script loads its own")
        words[1:1] = launchers
        options.command, options.out = "script", FAILURES if options.out is None else options.out
        return options
    options.model, options.inputs = words[0], []
    while len(options.words) > 1:
        run.parse_args(options.words[1:], options)
        options.inputs += options.words[:1]
    if options.keep_going or options.keep_batch or options.module:
        run.error(
            f"--keep-going, --keep-batch and -m are for a script, and {options.model} is a model"
        )
    return options


def _is_model(word: str) -> bool:
    """A script is text. A model with a known suffix counts even if it is missing or damaged."""
    suffix = Path(word).suffix.lower()
    if is_hub_source(word) or suffix in (".onnx", ".pt", ".pt2", ".pth"):
        return True
    if suffix == ".py" or not os.path.isfile(path := os.path.expanduser(word)):
        return False
    try:
        with open(path, "rb") as file:
            return any(byte < 9 for byte in file.read(1024))
    except OSError:
        return False
