"""The saves in ``tests/format_3`` must always open whole, so never write them again."""

import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from gymnasium.wrappers import NormalizeObservation
from torchrl.checkpoint import Checkpoint

from tests.resume.programs import outcome
from tests.resume.small import (
    STOP,
    cartpole,
    dqn,
    n_step_buffer,
    stock,
    trained,
    uneven,
    vector,
    wrapped,
)
from torchrl_ext import ResumeHook

FIXTURES = Path(__file__).parents[1] / "format_3"


def with_the_stock_collector(*hooks):
    collector = stock(partial(wrapped, lambda: NormalizeObservation(cartpole())))
    saving = {"replay_buffer": n_step_buffer(), "checkpoint": Checkpoint(format="archive")}
    return dqn(collector, *hooks, **saving)


def with_a_vector_collector(*hooks):
    return dqn(vector(uneven), *hooks, checkpoint=Checkpoint(format="archive"))


BUILDS = {"stock": with_the_stock_collector, "vector": with_a_vector_collector}


@pytest.mark.filterwarnings("error:ResumeHook")
@pytest.mark.parametrize("name", BUILDS)
def test_format_3_goes_on_to_the_end_of_the_unbroken_run(name, tmp_path):
    shutil.copy(FIXTURES / f"{name}.torchrl", tmp_path / f"checkpoint-{STOP:012}.torchrl")
    trainer, rollouts = BUILDS[name](ResumeHook(tmp_path)), []
    trainer.register_op("batch_process", rollouts.append)
    resumed, whole = outcome(trained(trainer)), outcome(trained(BUILDS[name]()))
    for run in (resumed, whole):
        run["returns"].sort(), run["lengths"].sort(), run.pop("ends")
    assert len(rollouts) == 3
    # Another machine or version of torch may round otherwise than the one that saved it.
    torch.testing.assert_close(resumed, whole, atol=1e-4, rtol=0)


@pytest.mark.parametrize("module", ["fixes.unsaved_state", "resume.hook"])
@pytest.mark.slow
def test_a_newer_format_is_refused(module, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(f"torchrl_ext.{module}.FORMAT_VERSION", 4)
        trained(dqn(None, ResumeHook(tmp_path)), 8)
    trainer = dqn(None, ResumeHook(tmp_path))
    with pytest.raises(ValueError, match=r"format 4.*upgrade torchrl_ext"):
        trainer.train()
    assert not trainer.collected_frames and not len(trainer.replay_buffer)
