"""Pace a trainer whose updates are made by a Ray actor: the Ray learner.

Its loop fixes the number of updates before it knows the new transitions. So it is held in warm-up,
where it sends none, and the due ones are sent from ``post_steps``, the one stage that it always
runs. This is the only setup in which the trainer's own loop does not make the updates.
"""

import math
from collections.abc import Callable
from functools import partial

from torchrl_ext.host.processes import publish_weights, step_learner
from torchrl_ext.host.trainers import log_values
from torchrl_ext.loop.edits import Add, Call, Edit, Override
from torchrl_ext.loop.facts import Facts
from torchrl_ext.throttle.distributed.background import background_of
from torchrl_ext.throttle.distributed.ray_actors import shape_writes
from torchrl_ext.throttle.guards import Upkeep
from torchrl_ext.throttle.pacer import Pacer
from torchrl_ext.throttle.throttle import Throttle


def throttle_remote_learner(facts: Facts, throttle: Throttle) -> list[Edit]:
    """Return the edits that send the Ray learner the updates that ``throttle`` finds due."""
    background = background_of(facts)

    def make_updates() -> None:
        steps = throttle.steps_due()
        while steps:
            # A time budget has to see each update, to stop after it.
            count = 1 if throttle.budget.is_limited else throttle.updates_until_sync(steps)
            step_learner(facts.trainer, count)
            throttle.after_update(count)
            if background is not None:
                background.dispatcher.after_update()
            steps = min(steps - count, throttle.updates_owed(throttle.counters.transitions))

    return _in_place_of_the_loop(facts, throttle, make_updates)


def sync_remote_learner(facts: Facts, pacer: Pacer) -> list[Edit]:
    """Return the edits that send the trainer's usual updates, with ``pacer``'s syncs among them."""
    trainer = facts.trainer

    def make_updates() -> None:
        is_ready = _is_learning(facts) and len(trainer.replay_buffer) >= facts.batch_size
        steps = trainer.optim_steps_per_batch * trainer.num_epochs if is_ready else 0
        while steps:
            count = pacer.updates_until_sync(steps)
            step_learner(trainer, count)
            pacer.after_update(count)
            steps -= count
        pacer.after_updates()

    shaping = Call(partial(shape_writes, facts, None))
    return [shaping, *_in_place_of_the_loop(facts, pacer, make_updates)]


def _in_place_of_the_loop(
    facts: Facts, pacer: Pacer, make_updates: Callable[[], None]
) -> list[Edit]:
    upkeep = Upkeep(facts.trainer, pacer.logs)

    def update_remote_learner() -> None:
        if facts.owned is not None:  # the loop then skips pre_steps_log
            pacer.after_rollout(None)
        make_updates()
        log_values(facts.trainer, upkeep())
        # Epsilon reaches the workers with the weights, also when those have not changed.
        publish_weights(facts.trainer, force=facts.anneals_epsilon and _is_learning(facts))

    return [
        Override(facts.collector, "init_random_frames", math.inf),
        Add("post_steps", update_remote_learner, first=True),
    ]


def _is_learning(facts: Facts) -> bool:
    return facts.trainer.collected_frames >= facts.warm_up
