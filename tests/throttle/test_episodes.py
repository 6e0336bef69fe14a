"""Updates that wait for episodes to end, against a walk through a script of the episodes."""

import io
import math
import random
from fractions import Fraction
from functools import partial
from pathlib import Path

import gymnasium
import pytest
import torch
from stable_baselines3 import DQN
from tensordict import TensorDict
from torchrl.checkpoint import Checkpoint
from torchrl.collectors import MultiAsyncCollector, MultiSyncCollector
from torchrl.data import (
    LazyTensorStorage,
    MultiStep,
    SamplerWithoutReplacement,
    TensorDictReplayBuffer,
)
from torchrl.envs.transforms import MultiStepTransform

from tests import tiny
from tests.off_policy import Logs, Run, add, make_buffer, make_trainer
from torchrl_ext import (
    EpisodeStatsHook,
    FastCollectHook,
    UpdateSchedule,
    VectorCollector,
    explain,
)
from torchrl_ext import TargetSyncHook as Sync
from torchrl_ext import ThrottledOptimizerHook as Throttle

pytestmark = pytest.mark.filterwarnings("ignore:SharedMemWeightSyncScheme")

ENVS, STEPS = 3, 12
TOTAL = ENVS * STEPS
DONE = ("next", "done")


class Scripted(tiny.Walk):
    """Ends an episode at the given transitions, which count from 1, step by step.

    Odd ones are terminations, and even ones truncations. These environments may be some of
    ``width`` in all, from number ``first`` on, and may start after ``past`` transitions.
    """

    def __init__(self, ends, envs=ENVS, first=0, width=None, past=0):
        super().__init__(envs)
        self.ends, self.width = torch.tensor(ends), width or max(envs, 1)
        self.numbers = past + first + 1 + torch.arange(max(envs, 1)).reshape(*self.batch_size, 1)

    def _step(self, tensordict):
        out = super()._step(tensordict)
        done, is_odd = torch.isin(self.numbers, self.ends), self.numbers % 2 == 1
        self.numbers = self.numbers + self.width
        return out.update({"done": done, "terminated": done & is_odd, "truncated": done & ~is_odd})


def walk(ends, total, every, *, train_freq, learning_starts, gradient_steps=0, ratio=0):
    """List the updates and syncs of each transition, as ("update", t) and ("sync", t)."""
    events, episodes, earned = [], 0, 0
    for t in range(1, total + 1):
        is_learning = t > learning_starts
        earned += ratio * is_learning
        episodes += t in ends
        if t in ends and episodes % train_freq == 0 and is_learning:
            updates = gradient_steps + math.floor(earned)
            earned -= math.floor(earned)
            events += [("update", t)] * updates
        if t % every == 0:
            events.append(("sync", t))
    return events


class Case:
    """A random script of episodes, a schedule, and what they should come to."""

    def __init__(self, seed):
        rng = random.Random(seed)
        self.ends = sorted(rng.sample(range(1, TOTAL + 1), 13))
        self.every, self.warm_up = rng.randint(2, 7), rng.randint(1, 6)
        common = {"train_freq": rng.randint(1, 3), "learning_starts": rng.randint(7, 14)}
        steps, ratio = rng.randint(1, 2), Fraction(rng.randint(2, 3), 7)
        self.arguments, by_hand = [
            ({"gradient_steps": steps}, {"gradient_steps": steps}),
            ({"updates_per_transition": ratio}, {"ratio": ratio}),
            ({"samples_per_insert": 4 * ratio}, {"ratio": ratio}),
        ][seed % 3]
        self.arguments |= {**common, "unit": "episodes"}
        self.expected = walk(self.ends, TOTAL, self.every, **common, **by_hand)

    def hooks(self):
        throttle = Throttle(**self.arguments, ignore="n-step returns cut short")
        return throttle, Sync(self.every, "transitions")

    def totals(self, rollout):
        """The updates that are due after each rollout."""
        updates = [t for kind, t in self.expected if kind == "update"]
        return [sum(t <= end for t in updates) for end in range(rollout, TOTAL + 1, rollout)]


def with_agents(rollout, shared):
    """Give two agents flags. The first goes with the episode, or with ``shared`` with nothing."""
    done = rollout[DONE]
    flags = torch.stack([~done if shared else done, torch.zeros_like(done)], -2)
    rollout["next", "agents"] = TensorDict(done=flags, batch_size=flags.shape[:-1])
    return rollout if shared else rollout.exclude(DONE)


def restore_done(rollout):
    return rollout.set(DONE, rollout["next", "agents", "done"].any(-2))


def shuffled(rollout):
    return rollout.reshape(-1)[torch.randperm(rollout.numel())]


def shifting_done():
    """This copies a done flag to every row whose window ends there."""
    n_step = MultiStep(0.99, 3)
    n_step.done_keys = ("truncated",)
    return n_step


def n_step_buffer():
    return make_buffer(ndim=2, transform=MultiStepTransform(2, 0.99))


BATCHINGS = {
    "stacked": lambda: {},
    "in two dimensions": lambda: {"buffer": make_buffer(ndim=2)},
    "flattened": lambda: {"collector": {"postproc": lambda rollout: rollout.reshape(-1)}},
    "padded": lambda: {"collector": {"split_trajs": True}},
    "shuffled by an op": lambda: {
        "op": lambda rows: rows.reshape(-1)[torch.randperm(rows.numel())]
    },
    "n-step": lambda: {"collector": {"postproc": MultiStep(0.99, 3)}},
    "n-step with shifted flags": lambda: {"collector": {"postproc": shifting_done()}},
    "n-step in the buffer": lambda: {"buffer": n_step_buffer()},
    "agents": lambda: {"collector": {"postproc": partial(with_agents, shared=True)}},
    "agents alone": lambda: {
        "collector": {"postproc": partial(with_agents, shared=False)},
        "op": restore_done,
    },
    "stored by the collector": lambda: {"owned": True},
    "stored padded by the collector": lambda: {"owned": True, "collector": {"split_trajs": True}},
}


def scripted_trainer(case, steps, op=None, past=0, **settings):
    settings = {"frames": TOTAL, "warm_up": case.warm_up, **settings}
    trainer = make_trainer(env=Scripted(case.ends, past=past), rollout=ENVS * steps, **settings)
    if op is not None:
        trainer.register_op("batch_process", op)
    return trainer


def test_three_updates_for_every_two_episodes():
    trainer = make_trainer(env=Scripted([2, 3, 7, 8, 9, 16]), frames=18, rollout=3)
    throttle = Throttle(train_freq=2, unit="episodes", gradient_steps=3)
    run = Run(add(trainer, throttle, stats := EpisodeStatsHook()))
    assert run.updates_after_rollout == [3, 3, 6, 6, 6, 9]
    assert throttle.episodes == len(stats.returns) == 6
    run.check_stored(18)


def test_updates_at_a_ratio_wait_for_each_episode_s_end():
    settings = {"frames": 12, "rollout": 1, "warm_up": 3, "logger": Logs(), "log_interval": 0}
    trainer = make_trainer(env=Scripted([2, 5, 9], 0), **settings)
    run = Run(add(trainer, Throttle(unit="episodes", updates_per_transition=1), Sync(2, "updates")))
    assert run.updates_after_rollout == [0, 0, 0, 0, 2, 2, 2, 2, 6, 6, 6, 6]
    assert trainer.logger.values["throttle/episodes"] == [0, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3]


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
def test_updates_and_syncs_do_not_depend_on_the_batching(seed):
    case, rng = Case(seed), random.Random(seed)
    for name, settings in BATCHINGS.items():
        steps = rng.choice([1, 2, 3, 4, 6, 12])
        throttle, sync = case.hooks()
        trainer = scripted_trainer(case, steps, **settings())
        run = Run(add(trainer, throttle, sync))
        assert run.updates_after_rollout == case.totals(ENVS * steps), (name, steps)
        assert throttle.episodes == len(case.ends)
        run.check(case.expected)


def record(trainer):
    """Train, and return the updates and syncs. Unlike ``Run``, this leaves the collector alone."""
    events = []
    trainer.optimizer.register_step_pre_hook(lambda *_: events.append("update"))
    trainer.updater.listener = lambda: events.append("sync")
    trainer.train()
    return events


@pytest.mark.parametrize("envs", [0, ENVS])
def test_a_collector_that_writes_step_by_step_into_a_buffer_that_wraps_round(envs):
    case = Case(1)
    settings = {"extend_buffer": False, "total_frames": TOTAL}
    trainer = make_trainer(
        "plain",
        env=Scripted(case.ends, envs),
        frames=TOTAL,
        rollout=6,
        buffer=make_buffer(7),
        owned=True,
        collector=settings,
    )
    throttle, sync = case.hooks()
    assert record(add(trainer, throttle, sync)) == [kind for kind, _ in case.expected]
    assert throttle.episodes == len(case.ends)


def test_a_collector_that_writes_n_step_returns_which_its_buffer_holds_back():
    case = Case(1)
    settings = {"total_frames": TOTAL}
    buffer = make_buffer(transform=MultiStepTransform(2, 0.99))
    trainer = make_trainer(
        env=Scripted(case.ends, 0), frames=TOTAL, buffer=buffer, owned=True, collector=settings
    )
    Run(add(trainer, *case.hooks())).check(case.expected)


@pytest.mark.slow
@pytest.mark.parametrize("owned", [False, True])
def test_worker_processes(owned):
    # Workers write to a buffer in any order, so there an episode ends in all at once.
    case = Case(1)
    if owned:
        case.ends = [t for step in (2, 5, 6, 8) for t in range(4 * step - 3, 4 * step + 1)]
    makers = [partial(Scripted, case.ends, 2, first, 4) for first in (0, 2)]
    workers = partial(MultiSyncCollector, makers, postproc=torch.flatten)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(100, shared_init=owned), batch_size=4)
    trainer = make_trainer(collector=workers, frames=TOTAL, rollout=12, buffer=buffer, owned=owned)
    schedule = {"train_freq": 3, "learning_starts": 6}
    hooks = Throttle(**schedule, unit="episodes", updates_per_transition=1), Sync(5, "transitions")
    expected = walk(case.ends, TOTAL, 5, **schedule, ratio=1)
    assert record(add(trainer, *hooks)) == [kind for kind, _ in expected]


def test_whole_trajectories_are_counted_as_they_arrive():
    trainer = make_trainer(
        env=Scripted([2, 5, 9, 10], 0), frames=10, collector={"trajs_per_batch": 2}
    )
    throttle = Throttle(unit="episodes", updates_per_transition=1, learning_starts=1)
    assert Run(add(trainer, throttle)).updates_after_rollout == [4, 9]


def test_an_op_that_drops_rows_drops_no_episode():
    trainer = make_trainer(env=Scripted([4, 5, 6, 12]), frames=6, rollout=6)
    trainer.register_op("batch_process", lambda rollout: rollout[:, :1])
    throttle = Throttle(train_freq=2, unit="episodes")
    assert Run(add(trainer, throttle)).updates_after_rollout == [1, 2]


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.slow
def test_the_fast_collectors(fast):
    """Three environments, whose episodes last two, three and four steps."""
    makers = [partial(gymnasium.make, "Pendulum-v1", max_episode_steps=n) for n in (2, 3, 4)]
    ends = [ENVS * (t - 1) + n - 1 for t in range(1, 13) for n in (2, 3, 4) if t % n == 0]
    if fast:
        trainer = make_trainer(env=Scripted(ends), frames=TOTAL, rollout=9, owned=True)
        add(trainer, FastCollectHook())
    else:
        collector = partial(VectorCollector, gymnasium.vector.SyncVectorEnv(makers))
        trainer = make_trainer("DDPG", collector=collector, frames=TOTAL, rollout=9)
    schedule = {"train_freq": 2, "learning_starts": 10}
    add(trainer, Throttle(**schedule, unit="episodes", updates_per_transition=0.5))
    expected = walk(ends, TOTAL, 4, **schedule, ratio=Fraction(1, 2))
    assert record(add(trainer, Sync(4, "transitions"))) == [kind for kind, _ in expected]


def peer_updates(**arguments):
    """Run Stable-Baselines3. Return the transitions of its episodes' ends, and of its updates."""
    env = gymnasium.make("CartPole-v1", max_episode_steps=14)
    peer = DQN("MlpPolicy", env, buffer_size=200, batch_size=2, seed=0, device="cpu", **arguments)
    updates = []
    peer.policy.optimizer.register_step_pre_hook(lambda *_: updates.append(peer.num_timesteps))
    peer.learn(60)
    return (peer.replay_buffer.dones[:, 0].nonzero()[0] + 1).tolist(), updates


@pytest.mark.slow
@pytest.mark.parametrize(
    ("freq", "steps", "starts"), [(2, 3, 0), (2, 3, 30), (1, 1, 14), (1, -1, 0), (2, -1, 30)]
)
def test_the_counts_are_those_of_stable_baselines3(freq, steps, starts):
    ends, theirs = peer_updates(
        train_freq=(freq, "episode"), gradient_steps=steps, learning_starts=starts
    )
    rate = {"updates_per_transition": 1} if steps == -1 else {"gradient_steps": steps}
    if steps == -1:  # its first group also earns updates for its transitions in warm-up
        last_in_warm_up = max(t for t in [0, *ends[freq - 1 :: freq]] if t <= starts)
        theirs = theirs[starts - last_in_warm_up :]
    trainer = make_trainer(env=Scripted(ends, 0), frames=ends[-1], rollout=1)
    run = Run(
        add(trainer, Throttle(train_freq=freq, unit="episodes", learning_starts=starts, **rate))
    )
    expected = [sum(place <= t for place in theirs) for t in range(1, ends[-1] + 1)]
    assert run.updates_after_rollout == expected and theirs


@pytest.mark.parametrize("seed", range(3))
def test_the_schedule_by_itself(seed):
    for case in map(Case, range(seed, 60, 3)):
        schedule = UpdateSchedule(**case.arguments, batch_size=4)
        due = [schedule.updates_due(t, case.ends) for t in range(1, TOTAL + 1)]
        assert due == case.totals(1)


@pytest.mark.filterwarnings(
    "ignore:The (default|legacy) .*checkpoint|no target sync|training ended"
)
class TestResuming:
    @pytest.mark.parametrize(
        ("seed", "checkpoint"), [(0, Checkpoint), (1, lambda: None)], ids=["Checkpoint", "legacy"]
    )
    @pytest.mark.slow
    def test_after_any_rollout_even_with_updates_waiting(self, seed, checkpoint, tmp_path):
        case, events = Case(seed), []
        for past in range(0, TOTAL, 6):
            # The buffer cannot give a minibatch before transition 24.
            sampler = SamplerWithoutReplacement(drop_last=True)
            trainer = scripted_trainer(
                case,
                2,
                past=past,
                frames=past + 6,
                buffer=make_buffer(sampler=sampler, batch_size=24),
                checkpoint=checkpoint(),
                save_trainer_file=tmp_path / "saved",
            )
            throttle, sync = case.hooks()
            add(trainer, sync, throttle)
            events += Run(trainer.load_from_file(tmp_path / "saved") if past else trainer).events
        assert events == [kind for kind, _ in case.expected]
        assert throttle.episodes == len(case.ends)

    def test_a_run_without_the_hook_is_owed_nothing(self, tmp_path):
        saving = {"rollout": 3, "save_trainer_file": tmp_path / "saved"}
        make_trainer(frames=12, checkpoint=Checkpoint(), **saving).train()
        trainer = make_trainer(env=Scripted([14, 19], past=12), checkpoint=Checkpoint(), **saving)
        trainer.load_from_file(tmp_path / "saved")
        run = Run(add(trainer, Throttle(unit="episodes", updates_per_transition=1)))
        assert run.updates_after_rollout == [2, 2, 7, 7]

    @pytest.mark.parametrize("units", [("episodes", "transitions"), ("transitions", "episodes")])
    def test_another_unit_is_refused(self, units):
        saved, other = (Throttle(train_freq=2, unit=unit) for unit in units)
        add(make_trainer(), saved).train()
        with pytest.raises(ValueError, match="unit={}.*unit={}".format(*units)):
            other.load_state_dict(saved.state_dict())

    @pytest.mark.parametrize(
        "change", [None, {"count": -1}, {"totals": []}, {"transitions": [1.5]}, {"totals": [1, 2]}]
    )
    def test_damaged_groups_change_nothing(self, change):
        throttle = Throttle(train_freq=2, unit="episodes")
        before = throttle.state_dict()
        groups = change and before["groups"] | change
        with pytest.raises(ValueError, match="'groups'"):
            throttle.load_state_dict(before | {"groups": groups, "updates": 5})
        assert throttle.state_dict() == before


FIXTURE = Path(__file__).parents[1] / "format_4/episodes.torchrl"
FIXTURE_ENDS = [2, 4, 5, 9, 11, 14, 20, 21]


def fixture_trainer(**settings):
    """The fixture is its save after 12 transitions. It must always open: never write it again."""
    buffer = make_buffer(24, sampler=SamplerWithoutReplacement(drop_last=True), batch_size=15)
    throttle = Throttle(train_freq=2, unit="episodes", gradient_steps=3)
    trainer = make_trainer(rollout=3, buffer=buffer, **settings)
    return add(trainer, throttle, Sync(6, "transitions")), throttle


def test_format_4_goes_on_with_its_unfinished_group_and_the_updates_that_were_waiting():
    trainer, throttle = fixture_trainer(env=Scripted(FIXTURE_ENDS, past=12))
    trainer.load_from_file(FIXTURE)
    assert (throttle.transitions, throttle.episodes, throttle.updates) == (12, 5, 0)
    # Groups end at 4, 9, 14 and 21, and syncs fall at 6, 12, 18 and 24.
    assert "".join(event[0] for event in Run(trainer).events) == "uuusuuusuuusuuus"


def test_the_saved_state_is_plain_data():
    trainer, throttle = fixture_trainer(env=Scripted(FIXTURE_ENDS), frames=12)
    with pytest.warns(UserWarning, match="6 updates due"):
        trainer.train()
    torch.save(throttle.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert (state["format_version"], state["settings"]["unit"]) == (2, "episodes")
    assert state["groups"] == {"count": 5, "transitions": [4, 9], "totals": [3, 6]}


def test_a_time_budget_skips_the_rest_of_a_group():
    trainer, now = make_trainer(env=Scripted([1, 8]), frames=12), [0]
    trainer.collector.pre_collect_hook = lambda: now.append(now[-1] + 2)
    trainer.optimizer.register_step_post_hook(lambda *_: now.append(now[-1] + 1))
    budget = {"max_update_time_fraction": 0.5, "clock": lambda: now[-1]}
    throttle = Throttle(train_freq=1, unit="episodes", gradient_steps=5, **budget)
    run = Run(add(trainer, throttle, Sync(6, "transitions")))
    assert run.events == ["update", "update", "sync"] * 2 and throttle.skipped_updates == 6


def test_a_run_whose_episodes_do_not_end_says_so():
    trainer = add(make_trainer(env=Scripted([7])), Throttle(train_freq=2, unit="episodes"))
    with pytest.warns(UserWarning, match="no update.*had 1 finished episode"):
        trainer.train()


@pytest.mark.parametrize(
    ("arguments", "words", "rate"),
    [
        ({"train_freq": 2, "gradient_steps": 3}, "3 updates after every 2 finished episodes", None),
        ({"samples_per_insert": 2}, "per transition, made after every finished episode", 0.5),
    ],
)
def test_what_explain_and_the_target_sync_say(arguments, words, rate):
    sync = Sync(4, "transitions")
    said = explain(add(make_trainer(), Throttle(**arguments, unit="episodes"), sync))
    assert words in " ".join(str(said).split()) and said.findings == []
    if rate is None:
        with pytest.raises(ValueError, match="not fixed"):
            sync.interval("updates")
    else:
        assert sync.interval("updates") == 4 * rate


class TestRefusals:
    def refused(self, trainer, words):
        with pytest.raises(ValueError, match=words):
            add(trainer, Throttle(train_freq=1, unit="episodes")).train()
        assert not trainer.collected_frames

    def test_asynchronous_collection(self):
        trainer = make_trainer(owned=True, async_collection=True)
        self.refused(trainer, "Set async_collection=False")
        assert trainer.async_collection

    def test_rollouts_that_are_marked_as_episodes_unless_they_are_some(self):
        self.refused(make_trainer(collector={"set_truncated": True}), "set_truncated=False")
        settings = {"set_truncated": True, "reset_at_each_iter": True}
        trainer = make_trainer(env=Scripted([1]), collector=settings)
        assert Run(add(trainer, Throttle(train_freq=1, unit="episodes"))).updates == 1 + 4 * ENVS

    def test_a_buffer_that_cannot_be_read_back(self):
        buffer = make_buffer(transform=lambda rows: rows)
        trainer = make_trainer(
            envs=0, buffer=buffer, owned=True, collector={"extend_buffer": False}
        )
        self.refused(trainer, "has a transform.*trainer alone")

    @pytest.mark.slow
    def test_workers_that_write_at_any_moment(self):
        worker = partial(MultiAsyncCollector, [partial(tiny.Walk, 0)])
        self.refused(make_trainer(collector=worker, owned=True), "any moment.*trainer alone")

    def test_a_buffer_that_is_overwritten_before_it_is_read(self):
        trainer = make_trainer(
            env=Scripted(range(6, 60, 6), 0),
            rollout=5,
            buffer=make_buffer(5),
            owned=True,
            collector={"trajs_per_batch": 1},
        )
        with pytest.raises(ValueError, match="holds 5 rows but the collector wrote 6"):
            add(trainer, Throttle(train_freq=1, unit="episodes")).train()

    def test_a_rollout_with_no_done_flag(self):
        trainer = make_trainer(collector={"postproc": lambda rollout: rollout.exclude(DONE)})
        self.refused(trainer, "keep that flag")

    @pytest.mark.parametrize("cls", [UpdateSchedule, Throttle])
    def test_arguments(self, cls):
        for arguments, words in [
            ({"train_freq": 1, "unit": "episode"}, "^unit must be.*'episodes'"),
            ({}, "got none"),
            ({"train_freq": 0, "updates_per_transition": 1}, "^train_freq"),
            ({"gradient_steps": 2, "updates_per_transition": 1}, "^gradient_steps"),
            ({"updates_per_transition": 1, "samples_per_insert": 1}, "exactly one"),
        ]:
            with pytest.raises(ValueError, match=words):
                cls(**{"unit": "episodes", **arguments})

    def test_questions_that_transitions_alone_cannot_answer(self):
        schedule = UpdateSchedule(train_freq=1, unit="episodes")
        for method in (schedule.updates_due, schedule.transition_of, schedule.most_updates_in):
            with pytest.raises(ValueError, match="where episodes end"):
                method(5)
