"""A part of a run, as the parts of a function."""

from collections.abc import Sequence

from tensorscope.codegen.names import Identifiers
from tensorscope.errors import UsageError
from tensorscope.extraction.assembly import FunctionParts, assemble
from tensorscope.extraction.regions import cluster_region, region_between
from tensorscope.session.run import Run


def function_parts(
    run: Run,
    cluster: str | None,
    inputs: Sequence[int] | None,
    outputs: Sequence[int] | None,
    name: str | None,
) -> FunctionParts:
    replayer, record = run.require_replayer(), run.record
    if not record.suspended:
        run.require_finished("extract")
    if name is not None and not (isinstance(name, str) and name.isidentifier()):
        raise UsageError(f"`name` must be a name in Python, such as 'block_3'; got {name!r}.")
    if inputs is None and outputs is None:
        region = cluster_region(record, "" if cluster is None else cluster, run.name)
    elif cluster is None:
        region = region_between(record, inputs, outputs)
    else:
        raise UsageError("Give either a cluster, or steps as `inputs` and `outputs`, not both.")
    title = f"module_{region.title}" if region.title[:1].isdigit() else region.title
    return assemble(replayer, region, name or Identifiers().claim(title))
