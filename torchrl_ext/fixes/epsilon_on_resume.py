"""Have a resumed ``DQNTrainer`` go on from its saved epsilon.

TorchRL's fault: the trainer anneals epsilon by the frames that it has collected since it last did
so, and does not save that count. After a load it anneals a second time for the whole run so far.
"""

from torchrl.trainers import Trainer

from torchrl_ext.host.trainers import take_unannealed_frames

FIX = "After a resume, epsilon is not annealed a second time for the frames of the checkpoint."


def resume_exploration(trainer: Trainer) -> None:
    """Cancel the second annealing. Call it as training starts, on a trainer of any kind."""
    frames = take_unannealed_frames(trainer)
    if frames and trainer.greedy_module.eps == trainer.greedy_module.eps_init:
        # Only the workers' copies were restored, and the next weight copy would reset them.
        trainer.greedy_module.step(frames)
