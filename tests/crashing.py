"""Train DQN with checkpoints, and kill the training process again and again.

Run as ``python -m tests.crashing <folder> <kills>``. Each life is a fork of this process, which
saves importing torch twenty times. It prints how each ended, and the last one's counts.
"""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import torch
from torchrl.checkpoint import Checkpoint, CheckpointRotation

from tests.off_policy import add, make_trainer
from torchrl_ext import FastUpdateHook, TargetSyncHook, ThrottledOptimizerHook

FRAMES = 600


class Syncs:
    """A count of the target's real steps, which is saved with the rest."""

    count = 0

    def __call__(self):
        self.count += 1

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Bomb:
    """Goes off in the middle of a save."""

    def __init__(self, saves):
        self.saves = saves

    def state_dict(self):
        self.saves -= 1
        if not self.saves:
            os.kill(os.getpid(), signal.SIGKILL)
        return {}

    def load_state_dict(self, state):
        pass


def live(folder, fatal_save, on_start):
    rotation = CheckpointRotation(folder, keep_last=2)
    trainer = make_trainer(
        frames=FRAMES,
        warm_up=12,
        collector={"total_frames": FRAMES},
        checkpoint=Checkpoint(),
        checkpoint_rotation=rotation,
        save_trainer_interval=10,
    )
    throttle = ThrottledOptimizerHook(train_freq=8, gradient_steps=3)
    add(trainer, throttle, TargetSyncHook(7, "transitions"), FastUpdateHook())
    trainer.updater.listener = syncs = Syncs()
    trainer.register_module("syncs", syncs)
    trainer.register_module("bomb", Bomb(fatal_save))
    if rotation.latest() is not None:
        trainer.load_from_file(folder, weights_only=True)
    start = throttle.transitions
    trainer.register_op("setup", on_start)
    trainer.train()
    [steps] = {int(state["step"]) for state in trainer.optimizer.state.values()}
    counts = {"start": start, "updates": steps, "syncs": syncs.count, "rows": len(trainer.buffer)}
    print(json.dumps(counts | {"epsilon": trainer.greedy_module.eps.item()}), flush=True)


def main(folder, kills):
    torch.set_num_threads(1)
    make_trainer()  # for the imports that it sets off
    chance = random.Random(0)
    for life in range(kills + 1):
        in_save = life < kills and life % 4 == 0
        ready, tell = os.pipe()
        if not (child := os.fork()):
            live(folder, 2 if in_save else 0, lambda: os.write(tell, b"!"))  # noqa: B023
            os._exit(0)
        os.close(tell)
        os.read(ready, 1)
        if life < kills and not in_save:
            # Timed from a new checkpoint or from the start, so that the run outlasts the kills.
            before = set(folder.glob("checkpoint-*"))
            deadline = time.monotonic() + 60  # the child may have ended without saving
            while life % 2 and set(folder.glob("checkpoint-*")) == before:
                assert time.monotonic() < deadline, "no new checkpoint"
                time.sleep(0.002)
            time.sleep(chance.uniform(0, 0.08))
            os.kill(child, signal.SIGKILL)
        print(json.dumps({"exit": os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])}), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
