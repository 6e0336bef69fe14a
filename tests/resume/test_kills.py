"""A process that is killed again and again ends as the run that was never stopped, bit for bit."""

import os
import pickle
import random
import signal
import sys
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import pytest
import torch

from tests.resume import programs
from tests.resume.programs import ROLLOUT, ROLLOUTS, build, outcome
from torchrl_ext import ResumeHook

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has torch"),
]


class Fuse:
    """Once lit, it sends a signal after a number of Python's calls, wherever those are made.

    As a module of the trainer, it is asked for its state in the middle of each save.
    """

    def __init__(self, number=None, in_save=False, calls=0):
        self.number, self.in_save, self.calls = number, in_save, calls

    def light(self, in_save):
        if self.number and in_save == self.in_save:
            sys.setprofile(self.burn)

    def burn(self, *event):
        self.calls -= 1
        if self.calls < 0:
            sys.setprofile(None)
            number, self.number = self.number, None
            os.kill(os.getpid(), number)

    def state_dict(self):
        self.light(in_save=True)
        return {}

    def load_state_dict(self, state):
        pass


def live(trainer, folder, fuse):
    """Train in a fork of this process, and return its exit code."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        warnings.filterwarnings("error", "ResumeHook")
        ResumeHook(folder, every=2 * ROLLOUT).register(trainer)
        trainer.register_module("fuse", fuse)
        starts = []

        def light_after_a_rollout(rollout):
            starts.append(trainer.collected_frames - ROLLOUT)
            if len(starts) == 1:
                with (folder / "starts").open("a") as file:
                    print(starts[0], file=file)
                fuse.light(in_save=False)

        trainer.register_op("post_steps_log", light_after_a_rollout)
        trainer.train()
        (folder / "outcome").write_bytes(pickle.dumps(outcome(trainer)))
        os._exit(0)
    except BaseException:
        (folder / "error").write_text(traceback.format_exc())
        os._exit(1)


def kill_and_resume(program, way, folder, seed):
    """Return the outcome without the hook, and of five lives their exit codes and leftovers."""
    torch.set_num_threads(1)
    whole = build(program, way)
    whole.train()
    chance = partial(random.Random(seed).randrange, 4000)  # fewer calls than a save has left
    fuses = [
        Fuse(signal.SIGTERM, False, chance()),
        Fuse(signal.SIGKILL, True, chance()),
        Fuse(signal.SIGTERM, True, chance()),
        Fuse(signal.SIGKILL, False, chance()),
        Fuse(),
    ]
    # No life trains this one, so each fork finds it as a program that has just started does.
    fresh, codes, cut_off = build(program, way), [], []
    for fuse in fuses:
        codes.append(live(fresh, folder, fuse))
        cut_off.append(len(list(folder.glob(".checkpoint-*"))))
    return outcome(whole), codes, cut_off


@pytest.fixture(scope="module")
def parent():
    """A process without pytest's threads, which imports the simulators once for all the lives."""
    with ProcessPoolExecutor(1) as pool:
        yield pool


# Each way to collect has an on-policy and an off-policy one.
@pytest.mark.parametrize(
    ("program", "way"),
    [
        (programs.mujoco_ppo, "fast"),
        (programs.mujoco_ppo, "vector"),
        (programs.recurrent_ppo, "stock"),
        (programs.n_step_dqn, "stock"),
        (programs.sac, "vector"),
        (programs.atari_dqn, "fast"),
    ],
)
def test_a_killed_run_ends_as_the_unbroken_one(program, way, parent, tmp_path):
    seed = f"{program.__name__} {way}"
    whole, codes, cut_off = parent.submit(kill_and_resume, program, way, tmp_path, seed).result()
    errors = [file.read_text() for file in tmp_path.glob("error")]
    assert codes == [0, -signal.SIGKILL, 0, -signal.SIGKILL, 0], errors
    assert cut_off[:3] == [0, 1, 0] and cut_off[-1] == 0
    starts = [*map(int, (tmp_path / "starts").read_text().split())]
    assert 0 == starts[0] < starts[1] == starts[2] < starts[3] <= starts[4] < ROLLOUT * ROLLOUTS
    resumed = pickle.loads((tmp_path / "outcome").read_bytes())
    assert len(whole["returns"]) > 1
    assert [key for key in whole if resumed[key] != whole[key]] == []
