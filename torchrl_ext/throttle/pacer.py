"""Count rollouts and updates, and move the target network when that is due.

A target sync without a throttle runs on this class alone. ``throttle.Throttle`` adds the choice of
how many updates to make. ``plan`` makes the methods ops of the trainer::

    pre_steps_log    after_rollout    store the rollout, and count its transitions
    post_optim       after_update     count the update, and step or sync the target
    post_steps       after_updates    without a throttle: this rollout gets no more updates

Updates and syncs keep the order of the transitions at which they fall due, however many of those a
rollout has. On a tie the updates go first.
"""

from tensordict import TensorDictBase

from torchrl_ext.host.trainers import past_updates
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.plans import Interval
from torchrl_ext.throttle.counters import Counters
from torchrl_ext.throttle.counting import CountRollout, past_transitions
from torchrl_ext.throttle.targets import Targets


class Pacer:
    """Follows the updates that the trainer makes, and moves the target among them.

    Args:
        facts: The trainer.
        counters: The totals, which it advances.
        count_rollout: Stores a rollout, and returns its transitions.
        targets: The target updaters.
        interval: How often to sync them. If None, they step after every update.
    """

    def __init__(
        self,
        facts: Facts,
        counters: Counters,
        count_rollout: CountRollout,
        targets: Targets,
        interval: Interval | None,
    ) -> None:
        self._facts, self._count_rollout, self._interval = facts, count_rollout, interval
        self.counters, self.targets = counters, targets
        self._syncs = 0
        self._rollout_is_open = False

    def start(self) -> None:
        """Take up the run where the trainer stands, which may be after a past without hooks."""
        self._count_the_past()
        self.skip_past_syncs()
        self.targets.start()

    def skip_past_syncs(self) -> None:
        """Take the syncs that the counters imply as made. Call it whenever they were loaded."""
        self._syncs = self._syncs_due()

    def after_rollout(self, rollout: TensorDictBase | None) -> None:
        """Store and count what the collector yielded: None, if it has filled the buffer itself."""
        self.add_transitions(self._count_rollout(rollout))

    def add_transitions(self, count: int) -> None:
        """Count new transitions, and make the syncs that come before their first update."""
        self.counters.transitions += count
        self._rollout_is_open = True
        self._sync_if_due()

    def after_update(self, count: int = 1) -> None:
        """Count the updates that were just made, and follow them."""
        self.counters.updates += count
        self.follow_update()

    def count_update(self) -> None:
        """Count an update, where the user's ops run before :meth:`follow_update`."""
        self.counters.updates += 1

    def follow_update(self) -> None:
        """Move the target after an update that is counted already."""
        if self._interval is None:
            self.targets.step()
        else:
            self._sync_if_due()

    def after_updates(self) -> None:
        """Make the sync that was waiting for the rollout's updates."""
        self._rollout_is_open = False
        self._sync_if_due()

    def logs(self) -> dict[str, float]:
        """Return the values for the trainer's logger. A target sync alone has none."""
        return {}

    def updates_until_sync(self, most: int) -> int:
        """Return how many of the next ``most`` updates can be made with no sync between them."""
        counts = range(1, most) if self._interval else ()
        return next((count for count in counts if self._syncs_due(count) > self._syncs), most)

    def _count_the_past(self) -> None:
        if not self.counters.transitions:
            self.counters.transitions = past_transitions(self._facts)
            self.counters.updates = past_updates(self._facts.trainer)

    def _sync_if_due(self) -> None:
        if self._interval is None:
            return
        every, unit = self._interval
        if getattr(self.counters, unit) < (self._syncs + 1) * every:  # the usual case, cheaply
            return
        for _ in range(self._syncs_due() - self._syncs):
            self.targets.sync()
            self._syncs += 1

    def _syncs_due(self, more_updates: int = 0) -> int:
        """The total of syncs that are due now, or that would be after so many more updates."""
        if self._interval is None:
            return 0
        every, unit = self._interval
        if unit == "updates":
            return (self.counters.updates + more_updates) // every
        return self._finished_transitions(more_updates) // every

    def _finished_transitions(self, more_updates: int) -> int:
        """The transitions that await no update. A rollout's updates sit at its last transition."""
        return self.counters.transitions - 1 if self._rollout_is_open else self.counters.transitions
