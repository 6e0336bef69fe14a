"""Keep TorchRL's logs working when the collector fills the replay buffer itself.

TorchRL's fault: such a collector yields None in place of a rollout, and the ``LogScalar`` and
``CountFramesLog`` ops at ``pre_steps_log`` crash on that. The stock trainers allow for it only with
``async_collection=True``, where they log from minibatches. This does the same in a synchronous run.
"""

from torchrl.trainers import CountFramesLog, LogScalar

from torchrl_ext.loop.edits import Add, Edit, Remove
from torchrl_ext.loop.facts import Facts

FIX = "LogScalar reads minibatches and CountFramesLog is dropped, since no rollout reaches them."


def log_edits(facts: Facts) -> list[Edit]:
    """Return the edits that move or drop those ops. There are none if the trainer gets rollouts."""
    if facts.owned is None:
        return []
    crashing = facts.of_type((LogScalar, CountFramesLog), "pre_steps_log")
    scalars = facts.of_type(LogScalar, "pre_steps_log")
    return [*map(Remove, crashing), *(Add("post_optim_log", op.function) for op in scalars)]
