"""The listing of a run, live or saved."""

import weakref

from tensorscope.inspection.source.listing import Listing, listing_of
from tensorscope.inspection.source.saved import saved_listing
from tensorscope.session.run import Run

_listings = weakref.WeakKeyDictionary[Run, dict[bool | None, tuple[object, Listing]]]()


def listing_of_run(run: Run, libraries: bool | None = None) -> Listing:
    """It is kept with the run, so the text outlasts later edits of its files."""
    record, findings = run.record, run.findings()
    if run.contents is not None:
        return saved_listing(record, findings, run.contents.lines, libraries)
    known = _listings.setdefault(run, {})
    progress = len(record.steps), sum(x.failed for x in record.calls), run.finished, findings
    if libraries not in known or known[libraries][0] != progress:
        has_ended = run.finished and run.returned and record.complete
        known[libraries] = progress, listing_of(record, findings, None, libraries, has_ended)
    return known[libraries][1]
