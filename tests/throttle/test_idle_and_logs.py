"""What a rollout with no update costs, and what is logged."""

import copy
from functools import partial
from types import SimpleNamespace

import pytest
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.trainers import UpdateWeights
from torchrl.weight_update import MultiProcessWeightSyncScheme

from tests import tiny
from tests.off_policy import ANNEALING, Logs, Run, Steer, add, make_trainer
from tests.oracles import close
from torchrl_ext import ThrottledOptimizerHook as Throttle


class Counting(Collector):
    """Notes after which rollouts it is sent weights."""

    def __init__(self, env, policy, own_copy=False, **settings):
        self.own, self.copies, self.rollouts = copy.deepcopy(policy) if own_copy else policy, [], 0
        super().__init__(env, self.own, auto_register_policy_transforms=False, **settings)

    def rollout(self):
        self.rollouts += 1
        return super().rollout()

    def update_policy_weights_(self, *args, **kwargs):
        self.copies.append(self.rollouts)
        super().update_policy_weights_(*args, **kwargs)


@pytest.mark.parametrize("kind", ["DQN", "SAC", "TD3"])
@pytest.mark.slow
def test_an_idle_rollout_samples_nothing_and_copies_nothing(kind):
    env = (tiny.Walk if kind == "DQN" else Steer)(3)
    trainer = make_trainer(kind, rollout=3, collector=partial(Counting, env))
    run = Run(add(trainer, Throttle(train_freq=12)))
    assert trainer.collector.copies == [4, 8]
    assert trainer.buffer.stats()["sample_calls"] == 2
    assert run.events == ["update", "sync"] * 2


def test_a_policy_of_the_collector_s_own_gets_its_first_weights_and_then_each_update():
    collector = partial(Counting, Steer(3), own_copy=True)
    trainer = make_trainer("SAC", rollout=3, collector=collector)
    add(trainer, Throttle(train_freq=12)).train()
    assert trainer.collector.copies == [1, 4, 8]


@pytest.mark.slow
def test_it_also_gets_epsilon_for_as_long_as_that_changes():
    collector = partial(Counting, tiny.Walk(3), own_copy=True)
    trainer, seen = make_trainer(frames=210, rollout=30, collector=collector), []
    trainer.register_op(
        "post_steps_log", lambda _: seen.append(trainer.collector.own[1].eps.item())
    )
    add(trainer, Throttle(train_freq=180)).train()
    assert trainer.collector.copies == [1, 2, 3, 4, 6]
    close(seen, [0.7, 0.4, 0.1, 0, 0, 0, 0])


def test_an_interval_between_copies_stays_in_rollouts():
    trainer = make_trainer("plain", frames=36, rollout=3, collector=partial(Counting, tiny.Walk(3)))
    add(trainer, UpdateWeights(trainer.collector, 3), Throttle(train_freq=12)).train()
    assert trainer.collector.copies == [6, 9, 12]


def test_what_cannot_be_seen_into_is_always_sent():
    trainer, sent = make_trainer("plain", rollout=3), []
    sender = SimpleNamespace(update_weights=lambda: sent.append(1))
    add(trainer, UpdateWeights(sender=sender), Throttle(train_freq=12)).train()
    assert len(sent) == 8


@pytest.mark.slow
def test_epsilon_reaches_a_worker_process_between_updates():
    def workers(policy, **settings):
        schemes = {"policy": MultiProcessWeightSyncScheme(strategy="tensordict")}
        return MultiSyncCollector(
            [partial(tiny.Walk, 0)], policy, weight_sync_schemes=schemes, **settings
        )

    def ask_worker(batch):
        state = trainer.collector.state_dict()["worker0"]["policy_state_dict"]
        seen.append(state["module.1.eps"].item())

    trainer, seen = make_trainer(collector=workers), []
    trainer.register_op("pre_steps_log", ask_worker)
    add(trainer, Throttle(train_freq=1000)).train()
    close(seen, [1 - frames / ANNEALING for frames in (0, 6, 12, 18)])


@pytest.mark.parametrize("frame_skip", [1, 3])
@pytest.mark.slow
def test_epsilon_anneals_as_it_does_without_the_hook(frame_skip):
    build = partial(make_trainer, warm_up=12, frame_skip=frame_skip)
    stock, throttled = Run(build()), Run(add(build(), Throttle(train_freq=16)))
    assert throttled.epsilons == stock.epsilons and len(set(stock.epsilons)) == 4


def test_logs():
    clock = SimpleNamespace(now=0.0)

    def spend(seconds, *_):
        clock.now += seconds

    trainer = make_trainer(warm_up=6, logger=Logs(), log_interval=0, frame_skip=2)
    trainer.register_op("batch_process", partial(spend, 1))
    trainer.optimizer.register_step_post_hook(partial(spend, 2))
    add(trainer, Throttle(train_freq=8, clock=lambda: clock.now)).train()
    logs = trainer.logger.values
    assert logs["throttle/transitions"] == [6, 12, 18, 24]
    assert logs["throttle/updates"] == [0, 1, 2, 3]
    assert logs["throttle/updates_per_transition"] == [0, 1 / 6, 2 / 12, 3 / 18]
    assert logs["throttle/update_time_fraction"] == [0, 2 / 4, 4 / 7, 6 / 10]
