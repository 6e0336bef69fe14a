import csv

import pytest
import torch
from torchrl.checkpoint import Checkpoint
from torchrl.record import CSVLogger

from tests import oracles, tiny, watch
from tests.oracles import close
from tests.tiny import EPOCHS, ROWS, gae_for, ppo_loss
from torchrl_ext import EpochValueHook, FastGAE

pytestmark = pytest.mark.slow


def test_the_trainer_s_logger_gets_statistics_from_before_normalisation(hook, tmp_path):
    trainer = tiny.ppo_trainer(logger=CSVLogger("run", str(tmp_path)), log_interval=0)
    hook().register(trainer)
    epochs = watch.train(trainer)

    expected = {}
    for number, epoch in enumerate(epochs):
        advantage = epoch.gae()
        if epoch is epoch.first:
            target = advantage + epoch.ordered(oracles.values(epoch.critic, epoch.rollout)[0])
            found = {"mean": advantage.mean(), "std": advantage.std(correction=0)}
            found["explained_variance"] = 1 - advantage.var() / target.var()
        elif hook is EpochValueHook:
            shift = (advantage - epoch.first.gae()).abs().mean()
            found = {f"shift_epoch_{number % EPOCHS + 1}": shift}
        else:
            found = {}
        for name, value in found.items():
            expected.setdefault(name, []).append([ROWS * (number // EPOCHS + 1), value.item()])

    files = {path.stem: path for path in (tmp_path / "run/scalars/advantage").iterdir()}
    assert files.keys() == expected.keys()
    for name, path in files.items():
        rows = csv.reader(path.read_text().splitlines())
        close([[float(cell) for cell in row] for row in rows], expected[name])


@pytest.mark.parametrize("given", [False, True])
def test_a_checkpoint_resumes_with_the_saved_gamma(given, hook, due, tmp_path):
    def build(gamma, rollouts):
        loss = ppo_loss()
        gae = FastGAE(gamma=gamma, lmbda=tiny.LMBDA, value_network=loss.critic_network)
        trainer = tiny.ppo_trainer(
            loss,
            gae=None if given else gae,
            rollouts=rollouts,
            checkpoint=Checkpoint(),
            save_trainer_file=tmp_path / "saved",
        )
        hook(gae if given else None).register(trainer)
        return trainer

    first = build(0.5, rollouts=1)
    first.train()
    resumed = build(0.99, rollouts=2).load_from_file(tmp_path / "saved")
    assert torch.equal(watch.weights(resumed), watch.weights(first))
    epochs = watch.train(resumed)
    assert len(epochs) == EPOCHS
    for epoch in epochs:
        close(epoch.seen["advantage"], due(epoch).gae(gamma=0.5))


def test_a_stock_checkpoint_loads_before_the_hook_is_registered(hook, tmp_path):
    files = {"save_trainer_file": tmp_path / "saved"}
    tiny.ppo_trainer(rollouts=1, checkpoint=Checkpoint(), **files).train()
    resumed = tiny.ppo_trainer(checkpoint=Checkpoint(), **files).load_from_file(tmp_path / "saved")
    hook().register(resumed)
    (first, *_) = watch.train(resumed)
    close(first.seen["advantage"], oracles.standardized(first.gae()))


def test_state_of_format_1_is_plain_tensors_and_numbers(hook, tmp_path):
    state = {
        "format_version": 1,
        "estimator": {"gamma": torch.tensor(0.5), "lmbda": torch.tensor(0.25)},
    }
    gae = gae_for(ppo_loss())
    hook = hook(gae)
    hook.load_state_dict(state)
    assert (gae.gamma, gae.lmbda) == (0.5, 0.25)
    torch.save(hook.state_dict(), tmp_path / "state")
    assert torch.load(tmp_path / "state", weights_only=True) == state


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"format_version": 2}, "format 2.*upgrade"),
        ({}, "format None.*damaged"),
        ({"format_version": 1}, "as it was when saved"),
        ({"format_version": 1, "estimator": {"gamma": torch.tensor(0.1)}}, "as it was when saved"),
    ],
)
def test_state_that_does_not_fit_is_refused_and_changes_nothing(state, message, hook):
    gae = gae_for(ppo_loss())
    with pytest.raises(ValueError, match=message):
        hook(gae).load_state_dict(state)
    close(gae.gamma, tiny.GAMMA)
