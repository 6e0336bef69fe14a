"""The faults that ``ResumeHook`` works around. Each test fails once TorchRL has fixed its fault.

``tests/resume`` shows that a run with the hook has none of them.
"""

import pytest
from torchrl.checkpoint import Checkpoint

from tests.off_policy import ANNEALING, make_trainer


def saving(file, **kwargs):
    return make_trainer(checkpoint=Checkpoint(), save_trainer_file=file, **kwargs)


def test_a_resumed_dqn_anneals_epsilon_twice(tmp_path):
    saving(tmp_path / "run", frames=12).train()
    trainer = saving(tmp_path / "run", frames=18).load_from_file(tmp_path / "run")
    trainer.train()
    assert trainer.greedy_module.eps.item() == pytest.approx(1 - (12 + 18) / ANNEALING)


def test_a_buffer_without_rows_cannot_be_saved(tmp_path):
    with pytest.raises(RuntimeError, match="non-initialized storage"):
        saving(tmp_path / "run", warm_up=12, save_trainer_interval=1).train()


def test_nothing_is_saved_when_the_collector_runs_out(tmp_path):
    trainer = saving(tmp_path / "run", frames=24, collector={"total_frames": 12})
    trainer.train()
    assert trainer.collected_frames == 12 and not (tmp_path / "run").exists()
