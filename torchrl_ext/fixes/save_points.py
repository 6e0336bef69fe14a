"""Have a trainer's ``CheckpointRotation`` save when it can, and when the run ends.

TorchRL's faults: saving a replay buffer that has had no rows raises, which ends a run during its
warm-up. And the trainer saves at its own ``total_frames``, but not when its collector runs out.
"""

from functools import partial

from torchrl.checkpoint import CheckpointRotation
from torchrl.trainers import Trainer

from torchrl_ext.loop.edits import Add, Edit, Override
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.replay import is_remote

FIX = "No save is tried while the buffer is empty, and one is made when the collector runs out."


def save_with(rotation: CheckpointRotation, facts: Facts) -> list[Edit]:
    """Return the edits that give the trainer ``rotation``, with both faults worked around."""
    trainer = facts.trainer
    destination = Override(trainer, "checkpoint_rotation", rotation)
    storage = None if is_remote(facts.buffer) else getattr(facts.buffer, "storage", None)
    last_frame = getattr(facts.collector, "total_frames", 0) * facts.frames_per_transition
    before_a_save = partial(_before_a_save, trainer, destination, rotation, storage, last_frame)
    return [destination, Add("post_steps", before_a_save)]


def _before_a_save(
    trainer: Trainer,
    destination: Override,
    rotation: CheckpointRotation,
    storage: object,
    last_frame: float,
) -> None:
    # Nothing has been learnt while the buffer is empty, so nothing is lost.
    destination.set(rotation if getattr(storage, "initialized", True) else None)
    if 0 < last_frame <= trainer.collected_frames:
        trainer.request_stop("the collector has made all its frames")  # a stop is saved
