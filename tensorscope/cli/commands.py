"""The commands that run no script. Each returns its exit status."""

import os
import re
from argparse import Namespace
from pathlib import Path

from tensorscope.api import conversion, saved
from tensorscope.api.graph import explorer_of
from tensorscope.api.scope import Scope, load, setup_of
from tensorscope.api.trace import Trace, run_of
from tensorscope.cli.console import FAULTY, FINE, INCOMPLETE, plain_warnings, say
from tensorscope.errors import UsageError
from tensorscope.loading.hub import is_hub_source
from tensorscope.loading.input_files import INPUT_SUFFIXES, is_input_file, with_files_read
from tensorscope.record.file.container import SUFFIX, file_path, unused_path
from tensorscope.record.notation import listed, shape_text
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.views.graph_page import write_page
from tensorscope.views.report_page import report_page
from tensorscope.views.verdict import run_verdict


@plain_warnings()
def run(options: Namespace) -> int:
    args, kwargs = _inputs(options.inputs, is_hub_source(options.model))
    directory = None if options.out is None else file_path(options.out)
    scope = load(options.model, device=options.device, trust=options.trust)
    examples = {} if options.inputs else _examples(scope)
    trace = scope.run(*args, **kwargs, **examples)
    print(trace.report())
    if directory is not None:
        say(f"Saved as {trace.save(unused_path(directory, Path(options.model).stem))}.")
    if _status(trace) == FAULTY and examples:
        say("The made-up inputs may be at fault, and not the model. Give real ones to tell.")
        return INCOMPLETE
    return _status(trace)


@plain_warnings()
def report(options: Namespace) -> int:
    trace = saved.open(options.path)
    if options.html is None:
        print(trace.report())
        return _status(trace)
    page = file_path(options.html)
    if page.suffix.lower() == SUFFIX or page.resolve() == file_path(options.path).resolve():
        raise UsageError(f"{page} is the name of a trace. Give the page's, such as report.html.")
    graph = explorer_of(trace.graph) if run_of(trace).record.steps else None
    print(
        write_page(
            page, report_page(run_of(trace).name, trace._repr_html_(), run_of(trace).record, graph)
        )
    )
    return _status(trace)


@plain_warnings()
def convert(options: Namespace) -> int:
    print(conversion.convert(options.path, options.folder))
    return FINE


def _inputs(words: list[str], takes_media: bool) -> Arguments:
    args, kwargs = [], {}
    for word in words:
        # A file's own name may have an equals sign, as in lr=0.1/x.npy.
        named = None if os.path.isfile(word) else re.fullmatch(r"([^=]+)=(.*)", word)
        if takes_media and not is_input_file(word):
            args.append(word)
            continue
        if not is_input_file(word):
            kinds = listed(INPUT_SUFFIXES, "or")
            raise UsageError(f"{word!r} is no input. Give FILE or NAME=FILE, ending in {kinds}.")
        if named is None:
            args.append(word)
        elif named[1] in kwargs:
            raise UsageError(f"The input {named[1]!r} is given twice.")
        else:
            kwargs[named[1]] = named[2]
    return with_files_read(args, kwargs)


def _examples(scope: Scope) -> dict[str, object]:
    loaded = setup_of(scope).loaded
    if loaded.onnx is None:
        raise UsageError(
            f"{loaded.name} needs inputs, such as x.npy or mask=mask.npy. They can be made up only "
            "for an ONNX file."
        )
    if examples := scope.example_inputs():
        shapes = (f"{name} {shape_text(getattr(x, 'shape', None))}" for name, x in examples.items())
        say(f"No input was given, so these are made up: {listed(shapes)}.")
    return examples


def _status(trace: Trace) -> int:
    verdict = run_verdict(run_of(trace))
    if verdict.level == "error":
        return FAULTY
    return FINE if verdict.is_complete else INCOMPLETE
