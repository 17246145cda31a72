"""The source of a profiled call, each line with its cost."""

from collections import defaultdict

from tensorscope.inspection.source.listing import Listing, listing_of
from tensorscope.profiling.result import Cost, Measurements
from tensorscope.profiling.totals import add
from tensorscope.views.profile_text import facts


def profile_listing(found: Measurements, libraries: bool | None = None) -> Listing:
    """A line's cost includes that of the calls that it makes."""
    totals = defaultdict[tuple[str, int], Cost](Cost)
    for cost in found.costs:
        for place in {(x.file, x.line) for x in cost.site.path() if x.file}:
            add(totals[place], cost)
    notes = {place: " · ".join(facts(found, total)) for place, total in totals.items()}
    listing = listing_of(found.record, notes=notes, libraries=libraries)
    for line in (x for file in listing.files for x in file.lines.values()):
        line.shapes = ""  # there is no room for both
    return listing
