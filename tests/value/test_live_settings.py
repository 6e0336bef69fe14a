"""A setting that is changed in the middle of a run counts from then on, as in stock TorchRL."""

import pytest
import torch
from torchrl.objectives import ValueEstimators
from torchrl.trainers import BatchSubSampler, ValueEstimatorHook

from tests import tiny, watch
from tests.off_policy import add
from tests.oracles import close
from tests.tiny import GAMMA, LMBDA
from torchrl_ext import EpochValueHook, FastUpdateHook, InLossValueHook, RolloutValueHook
from torchrl_ext.loop.facts import read_facts

pytestmark = pytest.mark.slow

HOOKS = [RolloutValueHook, EpochValueHook, InLossValueHook]
LATER = 0.5


def choose_gamma(loss, gamma):
    loss.make_value_estimator(ValueEstimators.GAE, gamma=gamma, lmbda=LMBDA)


CHANGES = {
    "a new estimator": lambda loss: choose_gamma(loss, LATER),
    "an assigned gamma": lambda loss: setattr(loss.value_estimator, "gamma", torch.tensor(LATER)),
    "a gamma changed in place": lambda loss: loss.value_estimator.gamma.fill_(LATER),
}


def final_weights(change, *hooks):
    """One update on each whole rollout, so that all stages are stock TorchRL's algorithm."""
    torch.manual_seed(0)
    loss = tiny.ppo_loss(entropy_bonus=False)
    choose_gamma(loss, GAMMA)
    optimizer = torch.optim.SGD(loss.parameters(), 0.1)
    trainer = tiny.plain_trainer(loss, rollouts=4, num_epochs=1, optimizer=optimizer)
    trainer.register_op("post_steps", lambda: trainer.collected_frames == 144 and change(loss))
    add(trainer, *hooks).train()
    return watch.weights(trainer)


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_the_loss_s_discount_is_followed(change):
    stock = final_weights(change)
    assert (stock - final_weights(lambda loss: None)).abs().max() > 1e-3
    for hook in HOOKS:
        close(final_weights(change, hook()), stock, 1e-5)
    close(final_weights(change, InLossValueHook(), FastUpdateHook()), stock, 1e-5)


def test_an_estimator_that_is_put_into_the_trainer_s_op_is_followed(hook, due):
    loss = tiny.ppo_loss()
    op = ValueEstimatorHook(tiny.gae_for(loss))
    trainer = add(tiny.plain_trainer(loss), op, hook())
    later = tiny.GAE(gamma=LATER, lmbda=LMBDA, value_network=loss.critic_network)
    trainer.register_op("post_steps", lambda: setattr(op, "value_estimator", later))
    first, *_, last = watch.train(trainer)
    close(first.seen["advantage"], first.gae())
    close(last.seen["advantage"], due(last).gae(LATER))


@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_that_was_given_an_estimator_raises_when_the_loss_gets_another(hook):
    trainer = tiny.plain_trainer()
    trainer.register_op("post_steps", lambda: choose_gamma(trainer.loss_module, LATER))
    with pytest.raises(ValueError, match="new value estimator during the run"):
        add(trainer, hook(tiny.gae_for(trainer.loss_module))).train()


def test_normalisation_that_is_turned_off_stays_off():
    trainer = add(tiny.from_env_trainer(), RolloutValueHook())
    loss = trainer.loss_module
    trainer.register_op("post_steps", lambda: setattr(loss, "normalize_advantage", False))
    first, *_, last = watch.train(trainer)
    assert abs(first.seen["advantage"].mean()) < 1e-5
    close(last.seen["advantage"], last.first.gae())


def test_the_windows_of_from_env_follow_their_sub_sampler():
    trainer = add(tiny.from_env_trainer(sub_traj_len=4), EpochValueHook())
    [op] = read_facts(trainer).of_type(BatchSubSampler, "process_optim_batch")
    trainer.register_op(
        "post_steps", lambda: vars(op.function).update(sub_traj_len=1, batch_size=6)
    )
    first, *_, last = watch.train(trainer)
    assert not first.seen["next", "done"].all() and last.seen["next", "done"].all()
    assert [len(minibatch) for minibatch in last.minibatches] == [6] * 8
