"""Pace a trainer whose updates are made by a Ray actor."""

import math
from functools import partial

from torchrl_ext.host.processes import publish_weights, step_learner
from torchrl_ext.host.trainers import log_values
from torchrl_ext.loop.edits import Add, Call, Edit, Override
from torchrl_ext.loop.facts import Facts
from torchrl_ext.throttle.distributed.ray_actors import shape_writes
from torchrl_ext.throttle.tally import Tally


class RemoteLearner:
    """Makes the due updates at ``post_steps``, the one stage that the Ray loop always runs.

    That loop would fix their number before it knows the new transitions, so it is held in warm-up.
    """

    def __init__(self, facts: Facts, tally: Tally) -> None:
        self._facts, self._tally = facts, tally

    def edits(self) -> list[Edit]:
        held = Override(self._facts.collector, "init_random_frames", math.inf)
        shaping = [] if self._tally.throttle else [Call(partial(shape_writes, self._facts, None))]
        return [*shaping, held, Add("post_steps", self._update, first=True)]

    def _update(self) -> None:
        facts, tally, throttle = self._facts, self._tally, self._tally.throttle
        trainer = facts.trainer
        if facts.owned is not None:
            tally.rollout(None)
        learning = trainer.collected_frames >= facts.warm_up
        if throttle is not None:
            steps = throttle.steps_due()
        else:
            ready = learning and len(trainer.replay_buffer) >= facts.batch_size
            steps = trainer.optim_steps_per_batch * trainer.num_epochs if ready else 0
        while steps:
            chunk = 1 if throttle and throttle.budget.is_limited else tally.updates_to_sync(steps)
            step_learner(trainer, chunk)
            tally.updated(chunk)
            steps = min(steps - chunk, tally.timeline.updates_owed() if throttle else steps)
        if throttle is None:
            tally.close_rollout()
        else:
            log_values(trainer, throttle.logs(None))
        publish_weights(trainer, force=learning and facts.anneals_epsilon)  # as epsilon is sent
