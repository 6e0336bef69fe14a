"""Have the priorities of a prioritized buffer follow every update.

TorchRL's fault: the op that updates priorities sits at ``post_loss``, a stage that is skipped when
the trainer has an ``OptimizationStepper``. ``TD3Trainer`` has no such op at all. Prioritized replay
then draws uniformly, without a word.
"""

from collections.abc import Callable

from tensordict import NestedKey, TensorDictBase
from torchrl.data import PrioritizedSampler

from torchrl_ext.loop.edits import Add, Edit, in_place_of
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.replay import Replay

FIX = "The buffer's priorities follow every update, also under a stepper."


def priority_edits(
    facts: Facts, replay: Replay, on_missing: Callable[[NestedKey], None]
) -> list[Edit]:
    """Plan an op that updates the priorities after each update.

    Args:
        facts: The trainer.
        replay: Its buffer, which is in this process.
        on_missing: Called with the buffer's priority key if a minibatch lacks it after an update.

    Returns:
        The edits. There are none if the buffer has no priorities, or the stepper sets them itself.
    """
    if not isinstance(replay.buffer.sampler, PrioritizedSampler):
        return []

    def update_priority(minibatch: TensorDictBase) -> None:
        key = replay.buffer.priority_key
        if minibatch.get(key, None) is None:
            on_missing(key)
        else:
            replay.stock.update_priority(minibatch)

    if facts.stepper is None:
        if facts.priority_ops:
            return in_place_of(facts.priority_ops[0], update_priority)
        return [Add("post_loss", update_priority, first=True)]
    sets_priorities = getattr(facts.stepper, "updates_replay_priority", False)
    if sets_priorities and facts.trainer.replay_buffer is replay.buffer:
        return []
    # Of the stages that follow a stepper, only this one is given the minibatch.
    return [Add("post_optim_log", update_priority, first=True)]
