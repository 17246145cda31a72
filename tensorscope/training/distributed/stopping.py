"""How the ranks of a job stop together at a NaN or inf, and before any of them has applied it.

Every rank votes at each step, and a failure is a flag on its vote. A rank that has met the flag
parks at its step. Once all are parked, none can be waiting in a collective, so all may raise.
If some do not come, the parked ones skip their update, go on, and try again at the next step.
"""

import math
import time
from collections.abc import Callable

from tensorscope.torch_compat.process_groups import collectives_so_far
from tensorscope.training.distributed.job import Job

# A rank that keeps pace with this one is most likely late. Any other may be in a collective.
SECONDS_IF_LATE, SECONDS_OTHERWISE, SECONDS_TO_SAVE = 10.0, 2.0, 30.0
_MAX_EXTRA_STEPS = 8
_FAILED = 1 << 44  # far above any number of votes


class Stopping:
    """This rank's side of the agreement to stop. In a single process it always stops at once.

    Attributes:
        is_due: It has met a failure, its own or another's, and goes on only for the other ranks.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._stops = 0  # a loop may catch one and go on
        self._collectives = 0
        self._has_communicated = False  # since the step before this one
        self._start()

    def _start(self) -> None:
        self.is_due = self._has_voted = self._has_ended = False
        self._has_kept_pace = True
        self._steps = self._votes = self._watching = self._round = self._extra_steps = 0
        self._waits_after = 0.0

    def others_have_failed(self) -> bool:
        """Vote for a step at which this rank has found nothing, and hear how the others vote.

        A NaN may be in one rank's loss or shard alone. So ranks that communicate wait for each
        other here, instead of in their next collective.
        """
        if not (self._job.has_joined and self._job.stops):
            return False
        self._vote(1)
        is_in_step = self._votes > (self._steps - 1) * self._watching and not self._job.is_uneven
        if self._has_communicated and is_in_step and self._steps > self._waits_after:
            seconds = SECONDS_IF_LATE if self._has_kept_pace else SECONDS_OTHERWISE
            self._has_kept_pace = self._wait(self._have_all_voted, seconds)
            if not self._has_kept_pace:  # ever more rarely, in case it is the wait that holds them
                self._waits_after = 2 * self._steps + 16
        self._has_voted = self._votes >= _FAILED
        return self._has_voted

    def arrive(self) -> None:
        """Tell the others that this rank is at a step that it will not apply."""
        if not self._has_voted:
            self._vote(1 if self.is_due else 1 + _FAILED)
        self._has_voted, self.is_due = False, True
        while self._job.read(self._key("verdict")) == "go on":
            self._round += 1
        self._count("parked", 1)
        self._job.count("failed", 1)

    def stops_here(self) -> bool:
        """After `arrive` and any saving: whether to raise, and not skip the update and go on."""
        job, verdict = self._job, self._key("verdict")
        self._count("saved", 1)

        def is_settled() -> bool:
            return self._count("parked") >= job.count("watching") or bool(job.read(verdict))

        is_complete = self._wait(is_settled, SECONDS_OTHERWISE) or (
            not self._is_behind() and self._wait(is_settled, SECONDS_IF_LATE - SECONDS_OTHERWISE)
        )
        # A rank that never steps, yet answers this one's collectives, may be in a `join`.
        may_be_needed = self._has_communicated or self._is_behind()
        goes_on = not is_complete and may_be_needed and self._extra_steps < _MAX_EXTRA_STEPS
        if job.agree(verdict, "go on" if goes_on else "stop") == "go on" and not self._has_ended:
            self._extra_steps += 1
            return False
        # A launcher ends every rank once one has exited.
        self._wait(lambda: self._count("saved") >= self._count("parked"), SECONDS_TO_SAVE)
        self._stops += 1
        self._start()
        return True

    def finish(self) -> None:
        """Wait for the others at the loop's end, in case one has failed in its last step."""
        job = self._job
        self._has_ended, self._waits_after = True, math.inf
        job.count("finished", 1)
        self._wait(
            lambda: self._tally() >= _FAILED or job.count("finished") >= job.count("joined"),
            SECONDS_OTHERWISE,
        )

    def _vote(self, vote: int) -> None:
        before, self._collectives = self._collectives, collectives_so_far()
        self._has_communicated = self._collectives != before
        self._steps += 1
        self._tally(vote)

    def _tally(self, vote: int = 0) -> int:
        self._votes = self._job.count(f"{self._stops}/votes", vote)
        return self._votes

    def _have_all_voted(self) -> bool:
        self._watching = self._job.count("watching")
        needed = self._steps * self._watching
        return self._votes >= needed or self._tally() >= needed

    def _is_behind(self) -> bool:
        """Whether some rank has passed this step."""
        passed = self._tally() % _FAILED - self._count("parked")
        return passed > (self._steps - 1) * self._job.count("watching")

    def _key(self, name: str) -> str:
        return f"{self._stops}/{self._round}/{name}"

    def _count(self, name: str, more: int = 0) -> int:
        return self._job.count(self._key(name), more)

    def _wait(self, is_done: Callable[[], bool], seconds: float) -> bool:
        start = time.monotonic()
        while not is_done():
            if (waited := time.monotonic() - start) > seconds:
                return False
            # One process serves the store, however many ranks ask.
            time.sleep(min(waited / 4, 0.01) + 2e-5 * self._job.world_size)
        return True
