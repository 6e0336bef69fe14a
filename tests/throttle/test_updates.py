"""How many updates a throttled trainer makes, and when its target moves."""

import random
from fractions import Fraction
from functools import partial
from itertools import cycle, product

import pytest
import torch
from stable_baselines3 import DQN
from torchrl.data import SamplerWithoutReplacement
from torchrl.envs import GymEnv
from torchrl.trainers import ReplayBufferTrainer, TargetNetUpdaterHook

from tests import watch
from tests.off_policy import KINDS, Hard, Run, Soft, add, bare_trainer, make_buffer, make_trainer
from tests.oracles import timeline
from tests.stock_trainers import offline_to_online
from torchrl_ext import TargetSyncHook as Sync
from torchrl_ext import ThrottledOptimizerHook as Throttle
from torchrl_ext import explain


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_every_trainer_stores_all_and_steps_its_target_once_per_update(kind):
    trainer = make_trainer(kind, frames=30, rollout=3, warm_up=9)
    run = Run(add(trainer, Throttle(train_freq=4)))
    assert run.updates_after_rollout == [0, 0, 0, 1, 1, 2, 3, 4, 4, 5]
    run.check(timeline(30, (4, 1), starts=9))
    run.check_stored(30)


UPDATERS = [(Hard, 1.0), (Soft, 0.25)]
INTERVALS = [(5, "transitions"), (3, "updates")]


@pytest.mark.parametrize(("kind", "syncing"), list(zip(KINDS, cycle(product(UPDATERS, INTERVALS)))))
@pytest.mark.slow
def test_every_trainer_syncs_at_the_interval(kind, syncing):
    (updater, tau), (every, unit) = syncing
    trainer = make_trainer(kind, frames=24, rollout=12, updater=updater)
    run = Run(add(trainer, Sync(every, unit), Throttle(train_freq=2, learning_starts=4)))
    run.check(timeline(24, (2, 1), 4, every, unit), tau)


def test_on_a_tie_the_updates_run_first():
    trainer = make_trainer(frames=12, rollout=12)
    run = Run(add(trainer, Throttle(train_freq=4, gradient_steps=2), Sync(3, "transitions")))
    assert "".join(event[0] for event in run.events) == "suusuusuus"


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_the_order_of_updates_and_syncs_does_not_depend_on_the_batching(seed):
    rng = random.Random(seed)
    a, b, starts, every = rng.randint(2, 7), rng.randint(1, 3), rng.randint(0, 9), rng.randint(1, 9)
    rate, arguments = [
        ((a, b), {"train_freq": a, "gradient_steps": b}),
        (Fraction(b, a), {"updates_per_transition": b / a}),
        (Fraction(b, a), {"samples_per_insert": 4 * b / a}),
    ][seed % 3]
    unit = ["transitions", "updates"][seed % 2]
    expected = timeline(24, rate, starts, every, unit)
    for envs, rollout in [(0, 1), (1, 24), *rng.sample([(2, 4), (3, 3), (3, 12), (4, 8)], 2)]:
        trainer = make_trainer(envs=envs, rollout=rollout, frame_skip=rng.randint(1, 4))
        hooks = [Throttle(**arguments, learning_starts=starts), Sync(every, unit)]
        run = Run(add(trainer, *rng.sample(hooks, 2)))
        run.check(expected)
        run.check_stored(24)
        assert run.updates_after_rollout == [
            sum(kind == "update" and t <= end for kind, t in expected)
            for end in range(rollout, 25, rollout)
        ]


@pytest.mark.parametrize(
    ("arguments", "updates"),
    [({"train_freq": 1}, 6), ({"updates_per_transition": 5}, 30), ({"samples_per_insert": 2}, 3)],
)
def test_rates(arguments, updates):
    assert Run(add(make_trainer(frames=6), Throttle(**arguments))).updates == updates


def test_three_environments_make_30_updates_where_a_modulo_gate_makes_10():
    assert Run(add(make_trainer(frames=120, rollout=3), Throttle(train_freq=4))).updates == 30


@pytest.mark.slow
def test_the_frame_skip_of_a_real_environment_is_not_counted():
    env = GymEnv("Pendulum-v1", frame_skip=4)
    trainer = make_trainer("SAC", env=env, frames=24, warm_up=12, frame_skip=4)
    assert Run(add(trainer, Throttle(train_freq=3))).updates_after_rollout == [0, 0, 2, 4]


@pytest.mark.parametrize(("freq", "steps", "starts"), [(4, 1, 10), (8, 3, 16), (5, 2, 0)])
@pytest.mark.slow
def test_the_counts_are_those_of_stable_baselines3(freq, steps, starts):
    arguments = {"train_freq": freq, "gradient_steps": steps, "learning_starts": starts}
    peer = DQN("MlpPolicy", "CartPole-v1", buffer_size=100, device="cpu", **arguments)
    places = []
    peer.policy.optimizer.register_step_pre_hook(lambda *_: places.append(peer.num_timesteps))
    peer.learn(40)
    run = Run(add(make_trainer(frames=40, rollout=1, envs=1), Throttle(**arguments)))
    assert run.updates_after_rollout == [sum(p <= t for p in places) for t in range(1, 41)]


@pytest.mark.parametrize("kind", ["DQN", "SAC", "TD3"])
@pytest.mark.slow
def test_where_the_stock_trainer_is_right_the_weights_are_the_same(kind):
    ends = []
    for hooks in ([], [Throttle(train_freq=6, gradient_steps=2)]):
        torch.manual_seed(0)
        trainer = add(make_trainer(kind, optim_steps_per_batch=2), *hooks)
        trainer.train()
        ends.append(watch.weights(trainer))
    assert torch.equal(*ends)


@pytest.mark.parametrize("steps", [0, -1, None, 7])
@pytest.mark.slow
def test_the_trainer_s_own_step_counts_are_overridden_and_then_restored(steps):
    trainer = make_trainer("TD3", optim_steps_per_batch=steps, num_epochs=3)
    run = Run(add(trainer, Throttle(train_freq=4)))
    assert run.updates_after_rollout == [1, 3, 4, 6]
    assert (trainer.optim_steps_per_batch, trainer.num_epochs) == (steps, 3)
    run.check_stored(24)


@pytest.mark.parametrize("prefetch", [None, 2])
@pytest.mark.slow
def test_a_sampler_that_runs_out_is_restarted(prefetch):
    buffer = make_buffer(sampler=SamplerWithoutReplacement(), prefetch=prefetch)
    run = Run(add(make_trainer(buffer=buffer, frames=12), Throttle(updates_per_transition=3)))
    assert run.updates_after_rollout == [18, 36]


def test_updates_wait_for_a_buffer_that_can_be_sampled_and_syncs_wait_for_them():
    buffer = make_buffer(sampler=SamplerWithoutReplacement(drop_last=True), batch_size=8)
    trainer = make_trainer(buffer=buffer, frames=12, rollout=3)
    run = Run(add(trainer, Throttle(train_freq=2), Sync(3, "transitions")))
    assert run.updates_after_rollout == [0, 0, 4, 6]
    run.check(timeline(12, (2, 1), 0, 3, "transitions"))


def test_a_buffer_that_is_emptied_is_not_sampled():
    trainer = make_trainer()
    trainer.register_op(
        "pre_steps_log",
        lambda _: trainer.buffer.empty() if trainer.collected_frames == 12 else None,
    )
    assert Run(add(trainer, Throttle(train_freq=3))).updates_after_rollout == [2, 2, 6, 8]


def test_updates_that_could_never_be_made_are_reported():
    buffer = make_buffer(sampler=SamplerWithoutReplacement(drop_last=True), batch_size=50)
    with pytest.warns(UserWarning, match="ended with 6 updates due"):
        add(make_trainer(buffer=buffer), Throttle(train_freq=4)).train()


def test_the_trainer_s_batch_size_serves_a_buffer_without_one():
    trainer = make_trainer(buffer=make_buffer(batch_size=None), batch_size=8)
    assert Run(add(trainer, Throttle(samples_per_insert=2))).updates == 6


def test_td3_s_targets_follow_each_step_of_its_actor():
    trainer = make_trainer("TD3", frames=12, rollout=3)
    order, stepper = [], trainer.optimization_stepper
    stepper.optimizer_critic.register_step_post_hook(lambda *_: order.append("c"))
    stepper.optimizer_actor.register_step_post_hook(lambda *_: order.append("a"))
    trainer.updater.listener = lambda: order.append("t")
    add(trainer, Throttle(train_freq=2), Sync(stepper.policy_update_delay, "updates")).train()
    assert "".join(order) == "ccat" * 3


def test_without_a_sync_hook_a_hard_update_counts_real_updates():
    trainer = make_trainer(rollout=3, updater=partial(Hard, value_network_update_interval=2))
    run = Run(add(trainer, Throttle(train_freq=4)))
    copied = [torch.equal(source, target) for source, target in run.weights]
    assert copied == [True, False, True, False, True, False, True]


class TestSyncWithoutAThrottle:
    def test_a_rollout_s_updates_sit_at_its_last_transition(self):
        trainer = make_trainer(frames=18, warm_up=12, optim_steps_per_batch=2, frame_skip=1)
        run = Run(add(trainer, Sync(4, "transitions")))
        assert "".join(event[0] for event in run.events) == "ssuussuu"
        run.check([(event, None) for event in run.events])

    def test_the_end_of_a_sampler_s_pass_is_no_update(self):
        buffer = make_buffer(sampler=SamplerWithoutReplacement())
        trainer = make_trainer(frames=12, buffer=buffer, optim_steps_per_batch=None, updater=Hard)
        run = Run(add(trainer, Sync(2, "updates")))
        run.check(timeline(5, (1, 1), 0, 2, "updates"), tau=1)


@pytest.mark.slow
class TestOtherWaysToStepTheTarget:
    @pytest.fixture
    def trainer(self):
        trainer = bare_trainer()
        ReplayBufferTrainer(trainer.buffer, flatten_tensordicts=True).register(trainer)
        return add(trainer, Throttle(train_freq=4))

    @pytest.mark.parametrize("stage", ["post_optim", "post_epoch", "post_steps"])
    @pytest.mark.parametrize("every", [None, 2])
    def test_the_updater_s_own_method_as_an_op(self, trainer, stage, every):
        trainer.register_op(stage, trainer.updater.step)
        add(trainer, *[Sync(every, "updates")] if every else [])
        Run(trainer).check(timeline(24, (4, 1), 0, every, "updates"))

    @pytest.mark.parametrize("every", [None, 2])
    def test_an_updater_that_a_plain_trainer_was_only_given(self, trainer, every):
        trainer.target_net_updater = trainer.updater
        add(trainer, *[Sync(every, "updates")] if every else [])
        Run(trainer).check(timeline(24, (4, 1), 0, every, "updates"))

    def test_a_function_that_steps_after_each_update_is_left_to_it(self, trainer):
        trainer.target_net_updater = trainer.updater
        trainer.register_op("post_optim", lambda: trainer.updater.step())
        Run(trainer).check(timeline(24, (4, 1)))

    @pytest.mark.parametrize("updater", [Soft, Hard])
    @pytest.mark.parametrize(("stage", "every"), [("post_optim", 2), ("post_steps", None)])
    def test_a_step_that_cannot_be_replaced_is_an_error(self, trainer, updater, stage, every):
        trainer.target_net_updater = updater(trainer.loss_module)
        trainer.register_op(stage, lambda: trainer.target_net_updater.step())
        add(trainer, *[Sync(every, "updates")] if every else [])
        with pytest.raises(RuntimeError, match="Remove your step"):
            trainer.train()

    def test_two_updaters_both_follow(self, trainer):
        other, steps = Soft(bare_trainer().loss_module), []
        other.listener = lambda: steps.append(1)
        for updater in (trainer.updater, other):
            trainer.register_op("post_optim", TargetNetUpdaterHook(updater))
        run = Run(add(trainer, Sync(2, "updates")))
        assert len(steps) == run.events.count("sync") == 3

    def test_an_updater_assigned_later_replaces_the_first(self):
        trainer = add(make_trainer(), Throttle(train_freq=4), Sync(2, "updates"))
        trainer.updater.listener = lambda: pytest.fail("the first updater was stepped")
        trainer.updater = trainer.target_net_updater = Hard(trainer.loss_module)
        Run(trainer).check(timeline(24, (4, 1), 0, 2, "updates"), tau=1)


class TestTheOtherUnit:
    @pytest.mark.parametrize(
        ("transitions", "updates"), [(10_000, 2_500), (2_500, 625), (40_000, 10_000)]
    )
    def test_with_a_throttle(self, transitions, updates):
        for sync in (Sync(transitions, "transitions"), Sync(updates, "updates")):
            add(make_trainer(), sync, Throttle(train_freq=4))
            assert (sync.interval("transitions"), sync.interval("updates")) == (
                transitions,
                updates,
            )

    def test_without_one(self):
        sync = Sync(100, "updates")
        add(make_trainer("TD3", rollout=6, optim_steps_per_batch=2, num_epochs=2), sync)
        assert sync.interval("transitions") == 150

    @pytest.mark.parametrize(
        ("every", "unit", "freq", "words"),
        [
            (10_000, "transitions", 4, "10,000 transitions, which is every 2,500 updates"),
            (10, "transitions", 3, "10 transitions, which is every 3.33 updates"),
            (1, "transitions", 256, "1 transition, which is every 0.00391 updates"),
            (1, "updates", 100, "1 update, which is every 100 transitions"),
        ],
    )
    def test_in_words(self, every, unit, freq, words):
        sync = Sync(every, unit)
        add(make_trainer(), Throttle(train_freq=freq), sync)
        assert sync.describe() == f"a target sync every {words}"


@pytest.mark.parametrize(
    ("settings", "every", "unit", "expected"),
    [({"online": False}, 3, "updates", [3, 6]), ({"offline_steps": 0}, 12, "transitions", [2, 4])],
)
@pytest.mark.slow
def test_target_sync_on_an_offline_to_online_trainer(settings, every, unit, expected):
    trainer, syncs = offline_to_online(**settings), []
    trainer.updater.listener = lambda: syncs.append(trainer.completed_steps)
    assert not explain(add(trainer, Sync(every, unit))).findings
    trainer.train()
    assert syncs == expected
