"""Decide when a watched run is judged, and tell the user of the findings.

The first verdict comes as soon as the record has enough, and ends the watching. Experiments that
were put off then run again each time the number of rounds has doubled, and when the run ends. A
round is a rollout with its updates, or a single update where there are no rollouts.
"""

import sys
from functools import partial
from typing import Literal

from torchrl_ext.common.findings import Finding, warn
from torchrl_ext.host.rollouts import before_each_rollout
from torchrl_ext.loop_check.report import Report
from torchrl_ext.loop_check.watcher import Watcher

OnFinding = Literal["warn", "raise"]


class RunCheck:
    """The check of one run. Building it starts the watching, and :meth:`end` must follow.

    Attributes:
        hooks: What has been added to the loop in order to watch it. Callers may add their own.
    """

    def __init__(self, watcher: Watcher, report: Report, on_finding: OnFinding) -> None:
        self.watcher = watcher
        self._record = watcher.record
        self._report = report
        self._on_finding = on_finding
        self._rounds = self._rounds_judged = 0
        # An error that is being handled as the run begins is not the run's own.
        self._outer_error = sys.exc_info()[1]
        self.hooks = watcher.start()
        see_collection = partial(watcher.tell, self._record.take_notes, "collection")
        self.hooks.enter_context(before_each_rollout(self._record.collector, see_collection))

    def after_round(self, remove_hooks: bool = True) -> None:
        """Judge the run if that is due. Within one of torch's hooks, they cannot be removed."""
        self.watcher.flush()
        self._rounds += bool(self._record.updates)
        if self._rounds >= 2 * self._rounds_judged and self._record.has_seen_enough:
            if remove_hooks:
                self.hooks.close()
            self.announce(self._judge(), self._on_finding)

    def end(self) -> list[Finding]:
        """Stop watching, judge what is open, and return the findings that are to be raised.

        Others are warned of here. So are all if the run has failed, so as not to hide its error.
        """
        error = sys.exc_info()[1]
        has_failed = error is not self._outer_error
        self.watcher.flush()
        self.hooks.close()
        if has_failed and not isinstance(error, Exception):  # such as Ctrl-C
            return []
        self._record.has_ended = True
        self._rounds += 1
        found = self._judge()
        if self._on_finding == "raise" and not has_failed:
            return found
        self.announce(found, "warn")
        return []

    def announce(self, found: list[Finding], how: OnFinding) -> None:
        """Warn of each finding, or raise one ``RuntimeError`` with all of them."""
        messages = [
            f"{finding} If it is intended: LoopCheckHook(ignore={finding.cause!r})."
            for finding in found
        ]
        if how == "raise" and messages:
            self._report.open.clear()  # the run ends here, too early to decide them
            raise RuntimeError("\n".join(messages))
        for message in messages:
            warn(message)

    def _judge(self) -> list[Finding]:
        """Run the open experiments, free the rows, and return the new findings."""
        self.watcher.stop()
        if self._rounds_judged:
            self._record.extrapolate(self._rounds / self._rounds_judged)
        self._rounds_judged = self._rounds
        found = self._report.judge(self._record, self.watcher.gap)
        self._record.forget()
        return found
