"""Step a trainer's target updaters, in place of its own ops. ``pacer`` says when."""

import torch
from torchrl.objectives import HardUpdate, TargetNetUpdater

from torchrl_ext.host.trainers import last_targets
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.recognise import updater_of


def step_now(updater: TargetNetUpdater) -> None:
    """Step ``updater``, and have a ``HardUpdate`` copy whatever its own count is."""
    if isinstance(updater, HardUpdate):
        updater.counter = updater.value_network_update_interval - 1
    updater.step()


class Targets:
    """The updaters that the trainer's ops step, and the one that the trainer was given.

    If no op is seen to step an updater, a function or a stepper of the user's may be doing so. The
    targets are then compared with a snapshot before each step, so that they never move twice.
    """

    def __init__(self, facts: Facts) -> None:
        self._trainer = facts.trainer
        updaters = dict.fromkeys(map(updater_of, facts.target_ops))
        self._of_ops: list[TargetNetUpdater] = list(updaters)
        self._snapshot: list[torch.Tensor] = []
        self._has_stepped = self._user_steps = False

    @property
    def updaters(self) -> list[TargetNetUpdater]:
        """Read anew each time, so that assigning ``trainer.target_net_updater`` takes effect."""
        given = self._trainer.target_net_updater
        if given is None or given in self._of_ops:
            return self._of_ops
        loss = getattr(given, "loss_module", None)
        return [given, *(updater for updater in self._of_ops if updater.loss_module is not loss)]

    def start(self) -> None:
        """Note where the targets stand as training starts."""
        self._take_snapshot()

    def step(self) -> None:
        """Step each updater after an update, unless the user's code did so after the first one."""
        if not self._has_stepped and self._have_moved():
            self._user_steps = True
        if not self._user_steps:
            self._step_all(force=False)

    def sync(self) -> None:
        """Step each updater, and have a ``HardUpdate`` copy."""
        self._step_all(force=True)

    def hard_counters(self) -> list[int]:
        """Return each ``HardUpdate``'s own count, which ``trainer.state_dict()`` leaves out."""
        return [updater.counter for updater in self._hard_updaters()]

    def load_hard_counters(self, counters: list[int]) -> None:
        """Restore what :meth:`hard_counters` gave."""
        for updater, counter in zip(self._hard_updaters(), counters, strict=False):
            updater.counter = counter

    def _hard_updaters(self) -> list[HardUpdate]:
        return [updater for updater in self.updaters if isinstance(updater, HardUpdate)]

    def _step_all(self, force: bool) -> None:
        if self._have_moved():
            raise RuntimeError(
                "an op or a stepper of yours steps trainer.target_net_updater, and so does the "
                "hook, so the target network would move too often. Remove your step."
            )
        for updater in self.updaters:
            if force:
                step_now(updater)
            else:
                updater.step()
        self._has_stepped = True
        self._take_snapshot()

    def _take_snapshot(self) -> None:
        if not self._of_ops and self.updaters:
            self._snapshot = self._state()

    def _have_moved(self) -> bool:
        return bool(self._snapshot) and not all(map(torch.equal, self._snapshot, self._state()))

    def _state(self) -> list[torch.Tensor]:
        """Copies of what any step changes. NaN is replaced, since it would differ from itself."""
        state = [torch.tensor(self.hard_counters())]
        for updater in self.updaters:
            state += map(torch.nan_to_num, last_targets(updater))
        return state
