"""A run that is stopped and resumed, against one that never stopped."""

import copy
import io
from functools import partial
from itertools import accumulate

import pytest
import torch
from torchrl.checkpoint import Checkpoint, CheckpointError
from torchrl.collectors import MultiSyncCollector
from torchrl.weight_update import MultiProcessWeightSyncScheme

from tests import tiny
from tests.off_policy import ANNEALING, KINDS, Hard, Run, add, make_trainer, prioritized_buffer
from tests.oracles import close, timeline
from torchrl_ext import TargetSyncHook as Sync
from torchrl_ext import ThrottledOptimizerHook as Throttle

pytestmark = pytest.mark.filterwarnings("ignore:The (default|legacy) .*checkpoint")


@pytest.fixture(params=["Checkpoint", "legacy file"])
def build(request, tmp_path):
    """Build a trainer that saves itself when it stops, to its ``save_trainer_file``."""

    def build(kind="DQN", **kwargs):
        checkpoint = Checkpoint() if request.param == "Checkpoint" else None
        kwargs = {"rollout": 3, "warm_up": 6, **kwargs}
        return make_trainer(
            kind, checkpoint=checkpoint, save_trainer_file=tmp_path / "saved", **kwargs
        )

    return build


def resume(trainer):
    return trainer.load_from_file(trainer.save_trainer_file)


def hooks(unit="transitions"):
    return Throttle(train_freq=8, gradient_steps=2), Sync(5 if unit == "transitions" else 3, unit)


def check_joined(first, second, whole):
    assert first.events + second.events == whole.events
    later = [first.updates + updates for updates in second.updates_after_rollout]
    assert first.updates_after_rollout + later == whole.updates_after_rollout
    assert first.epsilons + second.epsilons == whole.epsilons


@pytest.mark.parametrize("unit", ["transitions", "updates"])
@pytest.mark.filterwarnings("ignore:no (update|target sync) in the run")
@pytest.mark.slow
def test_a_stop_after_every_rollout(build, unit):
    whole = Run(add(make_trainer(rollout=3, warm_up=6, frame_skip=2), *hooks(unit)))
    runs = [Run(add(build(frames=3, frame_skip=2), *hooks(unit)))]
    for stop in range(6, 25, 3):
        runs.append(Run(resume(add(build(frames=stop, frame_skip=2), *hooks(unit)[::-1]))))
        assert torch.equal(runs[-1].first_target, runs[-2].weights[-1][1])
    assert [event for run in runs for event in run.events] == whole.events
    assert list(accumulate(run.updates for run in runs)) == whole.updates_after_rollout
    assert [run.epsilons[-1] for run in runs] == whole.epsilons
    assert whole.updates == 6 and len(runs[-1].trainer.buffer) == 24
    close(whole.epsilons[-1], 1 - 48 / ANNEALING)


@pytest.mark.parametrize("kind", KINDS[1:])  # the other tests have DQN
@pytest.mark.slow
def test_every_trainer(build, kind):
    first = Run(add(build(kind, frames=12), *hooks()))
    second = Run(resume(add(build(kind, frames=18), *hooks())))
    expected = timeline(18, (8, 2), 6, 5, "transitions")
    assert first.events + second.events == [event for event, _ in expected]
    assert (second.trainer.buffer[:12] == first.trainer.buffer[:]).all()


@pytest.mark.slow
def test_a_buffer_that_the_collector_owns(build):
    whole = Run(add(make_trainer(rollout=3, warm_up=6, owned=True), *hooks()))
    first = Run(add(build(frames=12, owned=True), *hooks()))
    check_joined(first, Run(resume(add(build(owned=True), *hooks()))), whole)


@pytest.mark.slow
def test_the_sync_hook_alone(build):
    whole = Run(add(make_trainer(rollout=3, warm_up=6), hooks()[1]))
    first = Run(add(build(frames=12), hooks()[1]))
    check_joined(first, Run(resume(add(build(), hooks()[1]))), whole)


@pytest.mark.slow
def test_a_hard_update_keeps_its_count(build):
    build = partial(build, updater=partial(Hard, value_network_update_interval=3), warm_up=0)
    Run(add(build(frames=6), Throttle(train_freq=3)))
    second = Run(resume(add(build(frames=18), Throttle(train_freq=3))))
    copied = [torch.equal(source, target) for source, target in second.weights]
    assert copied == [False, True, False, False, True]  # after updates 2 to 6


@pytest.mark.slow
def test_priorities_survive_a_checkpoint_that_holds_the_buffer_once(tmp_path):
    path = tmp_path / "saved"
    first = make_trainer(
        buffer=prioritized_buffer(), checkpoint=Checkpoint(), save_trainer_file=path
    )
    add(first, *hooks()).train()
    assert [name for name in Checkpoint.manifest(path)["components"] if "replay" in name] == [
        "replay_buffer"
    ]
    second = add(make_trainer(buffer=prioritized_buffer()), *hooks()).load_from_file(path)
    trees = [trainer.buffer.sampler.state_dict()["_sum_tree"] for trainer in (first, second)]
    assert [trees[0][row] for row in range(24)] == [trees[1][row] for row in range(24)]


@pytest.mark.slow
def test_workers_with_their_own_epsilon(build):
    def workers(policy, **settings):
        schemes = {"policy": MultiProcessWeightSyncScheme(strategy="tensordict")}
        return MultiSyncCollector(
            [partial(tiny.Walk, 0)], policy, weight_sync_schemes=schemes, **settings
        )

    add(build(frames=12, collector=workers), *hooks()).train()
    second = resume(add(build(collector=workers), *hooks()))
    second.train()
    close(second.greedy_module.eps, 1 - 24 / ANNEALING)


@pytest.mark.slow
class TestACheckpointFromBeforeTheHooks:
    pytestmark = pytest.mark.filterwarnings("ignore:the run was resumed with an empty")

    @pytest.mark.parametrize("frame_skip", [1, 3])
    def test_nothing_is_owed_for_its_past(self, build, frame_skip):
        build(frames=12, frame_skip=frame_skip).train()
        run = Run(add(resume(build(frame_skip=frame_skip)), *hooks()))
        expected = timeline(24, (8, 2), 6, 5, "transitions")
        run.check([(event, t) for event, t in expected if t > 12])
        close(run.epsilons[-1], 1 - 24 * frame_skip / ANNEALING)

    def test_it_can_be_stopped_and_resumed_again(self, build):
        build(frames=12).train()  # 3 updates
        Run(add(resume(build(frames=18)), *hooks()))
        throttle, sync = hooks()
        run = Run(resume(add(build(), throttle, sync)))
        assert (run.updates_after_rollout, throttle.updates) == ([0, 2], 7)

    def test_td3_s_syncs_fall_in_with_its_actor(self, build):
        build("TD3", frames=12).train()  # 3 updates, so the actor steps with the next
        run = Run(add(resume(build("TD3")), Throttle(train_freq=4), Sync(2, "updates")))
        assert run.events == ["update", "sync", "update", "update", "sync"]

    @pytest.mark.parametrize("kept", [0, 1])
    def test_one_hook_is_added_to_a_checkpoint_of_the_other(self, build, kept):
        add(build(frames=12), hooks()[kept]).train()
        run = Run(add(resume(add(build(), hooks()[kept])), hooks()[1 - kept]))
        expected = timeline(24, (8, 2), 6, 5, "transitions")
        run.check([(event, t) for event, t in expected if t > 12])

    def test_the_rate_is_changed_in_the_same_way(self, build):
        add(build(frames=12), *hooks()).train()
        run = Run(add(resume(build()), Throttle(train_freq=1)))
        assert run.updates_after_rollout == [3, 6, 9, 12]


def test_an_older_checkpoint_that_is_loaded_after_registering(tmp_path):
    make_trainer(frames=12, checkpoint=Checkpoint(), save_trainer_file=tmp_path / "saved").train()
    trainer = add(make_trainer(), Throttle(train_freq=4))
    with pytest.raises(CheckpointError, match=r"missing.*throttle"):
        trainer.load_from_file(tmp_path / "saved")
    trainer.load_from_file(tmp_path / "saved", strict="warn")
    assert Run(trainer).updates_after_rollout == [1, 3]


def test_a_lost_buffer_is_reported(tmp_path):
    make_trainer(frames=12, save_trainer_file=tmp_path / "saved").train()
    second = make_trainer().load_from_file(tmp_path / "saved")
    with pytest.warns(UserWarning, match="empty replay buffer"):
        add(second, *hooks()).train()


@pytest.mark.parametrize(
    ("changed", "settings", "words"),
    [
        (lambda: (Throttle(train_freq=1), hooks()[1]), {}, "train_freq=8.*train_freq=1"),
        (hooks, {"warm_up": 0}, "learning_starts=6.*learning_starts=0"),
        (lambda: (hooks()[0], Sync(5, "updates")), {}, "unit=transitions.*unit=updates"),
    ],
)
@pytest.mark.slow
def test_other_settings_are_refused(build, changed, settings, words):
    add(build(frames=12), *hooks()).train()
    with pytest.raises((ValueError, CheckpointError), match=words):
        resume(add(build(**settings), *changed()))


def test_state_that_was_loaded_before_registering_is_checked_when_training_starts():
    first, second = Throttle(samples_per_insert=2), Throttle(samples_per_insert=2)
    add(make_trainer(warm_up=6), first).train()
    second.load_state_dict(first.state_dict())
    assert second.state_dict() == first.state_dict()
    with pytest.raises(ValueError, match=r"learning_starts=6.*learning_starts=0"):
        add(make_trainer(), second).train()


def test_a_trainer_is_wound_back_to_its_own_earlier_state():
    trainer, saved = add(make_trainer(rollout=3), *hooks()), []

    def rewind(batch):
        if trainer.collected_frames == 9 and not saved:
            saved.append(copy.deepcopy(trainer.state_dict()))
        elif trainer.collected_frames == 18 and len(saved) == 1:
            trainer.load_state_dict(saved[0])
            saved.append(None)

    trainer.register_op("post_steps_log", rewind)
    expected = timeline(24, (8, 2), 0, 5, "transitions")
    twice = [event for event, t in expected if t <= 18] + [event for event, t in expected if t > 9]
    assert Run(trainer).events == twice


FORMAT_1 = {
    "format_version": 1,
    "settings": {"updates_per_transition": "1/10", "learning_starts": 6},
    "transitions": 27,
    "updates": 2,
    "surplus": 0,
    "skipped": 0,
    "hard_update_counters": [2],
}


def test_format_1():
    throttle, file = Throttle(updates_per_transition=0.1), io.BytesIO()
    add(make_trainer(frames=27, rollout=3, warm_up=6, updater=Hard), throttle).train()
    torch.save(throttle.state_dict(), file)
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == FORMAT_1


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"format_version": 3}, "format 3"),
        ({"updates": -1}, "'updates'"),
        ({"transitions": 2.5}, "'transitions'"),
        ({"surplus": None}, "'surplus'"),
        ({"settings": None}, "'settings'"),
        ({"hard_update_counters": ["2"]}, "'hard_update_counters'"),
    ],
)
def test_bad_state_changes_nothing(change, words):
    throttle = Throttle(updates_per_transition=0.1)
    before = throttle.state_dict()
    with pytest.raises(ValueError, match=words):
        throttle.load_state_dict({**FORMAT_1, **change})
    assert throttle.state_dict() == before
