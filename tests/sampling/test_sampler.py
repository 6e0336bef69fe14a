import copy
import io
import pickle
import random
from itertools import pairwise

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictSequential
from torchrl.collectors import Collector
from torchrl.data import (
    LazyMemmapStorage,
    LazyStackStorage,
    LazyTensorStorage,
    ListStorage,
    ReplayBuffer,
    SamplerWithoutReplacement,
    TensorDictMaxValueWriter,
    TensorDictReplayBuffer,
)
from torchrl.envs import InitTracker
from torchrl.modules import GRUModule, QValueActor
from torchrl.objectives import DQNLoss
from torchrl.objectives.value import GAE

from tests import oracles, tiny
from tests.oracles import close
from tests.tiny import GAMMA, LMBDA
from tests.watch import ROW, in_order
from torchrl_ext import FastGAE, TrajectorySampler

IDS, DONE = ("collector", "traj_ids"), ("next", "done")


def collect(envs, steps, seed=0, agents=0, **kwargs):
    env = tiny.Walk(envs, agents).append_transform(InitTracker())
    env.set_seed(seed)
    return next(iter(Collector(env, frames_per_batch=(envs or 1) * steps, **kwargs)))


def filled(*writes, storage=None, batch_size=8, sampler=None, **kwargs):
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(1000) if storage is None else storage,
        sampler=sampler or TrajectorySampler(),
        batch_size=batch_size,
        **kwargs,
    )
    for rows in writes:
        buffer.extend(rows)
    return buffer


def split(minibatch):
    """Cut a minibatch at its done flags, as an estimator would."""
    stops = (minibatch[DONE].reshape(len(minibatch), -1).all(1).nonzero().flatten() + 1).tolist()
    assert stops[-1] == len(minibatch)
    return [minibatch[start:stop] for start, stop in zip([0, *stops], stops, strict=False)]


def drawn(minibatches):
    return sorted(
        segment[ROW].tolist() for minibatch in minibatches for segment in split(minibatch)
    )


def expected(rollout, slice_len=None):
    rows = in_order(rollout)
    return oracles.pieces(list(zip(rows[ROW].tolist(), rows[IDS].tolist(), strict=True)), slice_len)


def orders(minibatches):
    return [minibatch[ROW].tolist() for minibatch in minibatches]


def test_known_answer_g():
    rows = tiny.make_rollout(obs=[1, 10, 2, 20], next_obs=[2, 20, 3, 30])
    [minibatch] = filled(rows.set(IDS, torch.tensor([0, 1, 0, 1])))
    assert minibatch["index"].tolist() in ([0, 2, 1, 3], [1, 3, 0, 2])
    GAE(gamma=0.5, lmbda=0.5, value_network=tiny.identity_critic())(minibatch)
    close(minibatch["advantage"][minibatch["index"].argsort()], [1.125, 0, 0.5, -4])


LAYOUTS = ["flat", "interleaved", "two dimensions", "memmap", "list", "lazy stack", "no ids"]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
def test_a_pass_over_any_storage(layout, seed):
    rng = random.Random(f"{layout} {seed}")
    envs, steps, writes = rng.randint(1, 4), rng.randint(3, 7), rng.randint(1, 3)
    slice_len, batch_size = rng.choice([None, None, 1, 2, 3]), rng.randint(1, 20)
    rollout = collect(envs, steps * writes, seed)
    chunks = list(rollout.split(1 if layout == "interleaved" else steps, dim=1))
    size = rng.randint(envs * steps, rollout.numel() + 5)  # so the ring wraps at any point
    if layout == "two dimensions":
        storage = LazyTensorStorage(size // envs * envs, ndim=2)
        kept = rollout[:, -(size // envs) :]
    else:
        kinds = {"memmap": LazyMemmapStorage, "list": ListStorage, "lazy stack": LazyStackStorage}
        storage = kinds.get(layout, LazyTensorStorage)(size)
        chunks = [chunk.reshape(-1).clone() for chunk in chunks]
        kept = torch.cat(chunks)[-size:]
    if layout == "no ids":
        # Nothing then shows that an environment goes on in a later write.
        if envs > 1:
            write = torch.arange(rollout.numel())[-size:] // (envs * steps)
            kept[IDS] = kept[IDS] + 1000 * write
        chunks = [chunk.exclude("collector") for chunk in chunks]
    sampler = TrajectorySampler(slice_len)
    buffer = filled(*chunks, storage=storage, batch_size=batch_size, sampler=sampler)
    before, critic = buffer[:].clone(), tiny.make_critic()
    stored = {row[ROW].item(): row for row in kept.reshape(-1)}

    for _ in range(2):
        minibatches = list(buffer)
        assert drawn(minibatches) == expected(kept, slice_len)
        for minibatch, following in zip(minibatches, [*minibatches[1:], None], strict=True):
            segments = split(minibatch)
            assert len(minibatch) <= batch_size or len(segments) == 1
            assert following is None or len(minibatch) + len(split(following)[0]) > batch_size
            originals = [
                torch.stack([stored[n] for n in segment[ROW].tolist()]) for segment in segments
            ]
            for segment, original in zip(segments, originals, strict=True):
                last = [False] * (len(segment) - 1) + [True]
                assert segment["next", "truncated"].flatten().tolist() == last
                assert segment["is_init"].flatten().tolist() == last[::-1]
                assert torch.equal(segment["next", "terminated"], original["next", "terminated"])
            answer = torch.cat(
                [oracles.rollout_gae(critic, rows, GAMMA, LMBDA) for rows in originals]
            )
            for cls in (GAE, FastGAE):
                gae = cls(gamma=GAMMA, lmbda=LMBDA, value_network=critic)
                close(gae(minibatch.clone())["advantage"], answer)
    assert (buffer[:] == before).all()


@pytest.mark.parametrize("seed", range(3))
def test_whole_trajectories_give_the_rollout_s_advantages(seed):
    rng, critic = random.Random(seed), tiny.make_critic()
    rollout = collect(rng.randint(1, 5), rng.randint(1, 20), seed)
    rollout["answer"] = oracles.rollout_gae(critic, rollout, GAMMA, LMBDA)
    # Among the buffer's transforms, so the marks must come first.
    gae = GAE(gamma=GAMMA, lmbda=LMBDA, value_network=critic)
    buffer = filled(rollout.reshape(-1), batch_size=rng.randint(1, 30)).append_transform(gae)
    seen = torch.cat(list(buffer))
    assert len(seen) == rollout.numel()
    close(seen["advantage"], seen["answer"])


class TestBoundaries:
    def test_one_step_episodes(self):
        rows = tiny.make_rollout([1, 5, 9], [2, 6, 10], terminated=[0, 1, 2]).set(
            ROW, torch.arange(3)
        )
        assert drawn(filled(rows)) == [[0], [1], [2]]

    def test_ids_that_each_column_counts_for_itself(self):
        rollout = collect(3, 10)
        local = rollout.clone().set(IDS, rollout["is_init"].squeeze(-1).cumsum(1))
        assert drawn(filled(local, storage=LazyTensorStorage(30, ndim=2))) == expected(rollout)

    @pytest.mark.parametrize("kept", [DONE, "is_init", ("next", "terminated", "truncated")])
    def test_the_storage_s_shape_and_one_flag(self, kept):
        rollout = collect(3, 10)
        keys = [("next", name) for name in kept[1:]] if len(kept) == 3 else [kept]
        buffer = filled(rollout.select(ROW, *keys), storage=LazyTensorStorage(30, ndim=2))
        assert drawn(buffer) == expected(rollout)

    @pytest.mark.parametrize("ids", [True, False])
    def test_padding_is_left_out(self, ids):
        padded = collect(3, 10, split_trajs=True)
        rows = padded.reshape(-1).exclude("is_init", *[] if ids else [IDS])
        assert drawn(
            filled(rows, sampler=TrajectorySampler(traj_key=IDS if ids else None))
        ) == expected(padded)

    def test_keys_of_one_s_own(self):
        rollout = collect(3, 10).reshape(-1)
        rows = rollout.select(ROW).update({"episode": rollout[IDS], "over": rollout[DONE]})
        sampler = TrajectorySampler(2, traj_key="episode", end_key="over")
        minibatches = list(filled(rows, sampler=sampler))
        assert drawn(minibatches) == expected(rollout, 2)
        assert all(torch.equal(each["over"], each[DONE]) for each in minibatches)

    def test_flags_that_are_not_stored_are_added_so_that_a_slice_bootstraps(self):
        rows = tiny.make_rollout([1, 2, 3], [2, 3, 4], terminated=[2])
        rows = rows.exclude(("next", "terminated"), ("next", "truncated"))
        [minibatch] = filled(rows, sampler=TrajectorySampler(2))
        GAE(gamma=0.5, lmbda=0.5, value_network=tiny.identity_critic())(minibatch)
        close(minibatch["advantage"][minibatch["index"].argsort()], [1.125, 0.5, -2])

    @pytest.mark.parametrize("shared", [True, False])
    def test_agent_groups_are_marked_too(self, shared):
        rollout = collect(2, 10, agents=2).reshape(-1)
        rows = rollout.clone()
        for name in ("done", "terminated", "truncated"):
            rows["next", "agents", name] = rows["next", name].unsqueeze(1).repeat(1, 2, 1)
        rows["agents", "is_init"] = rows["is_init"].unsqueeze(1).repeat(1, 2, 1)
        rows["next", "agents", "done"][:, 0] = True  # one agent that is done ends no trajectory
        if not shared:
            rows = rows.exclude(*[("next", name) for name in ("done", "terminated", "truncated")])
        [minibatch] = filled(rows, sampler=TrajectorySampler(2), batch_size=20)
        group = minibatch["next", "agents"]
        assert torch.equal(group["truncated"][:, 0], group["done"][:, 1])
        assert torch.equal(minibatch["agents", "is_init"][:, 0], minibatch["is_init"])
        assert torch.equal(
            group["terminated"], rows["next", "agents", "terminated"][minibatch["index"]]
        )
        assert drawn([minibatch.set(DONE, group["done"])]) == expected(rollout, 2)

    def test_a_write_starts_a_new_pass(self):
        rollout = collect(0, 30)
        buffer = filled(rollout[:20], storage=LazyTensorStorage(20))
        buffer.sample()
        for row in rollout[20:]:
            buffer.add(row)
        assert drawn(buffer) == expected(rollout[10:])
        buffer.empty()
        buffer.extend(rollout[:7])
        assert drawn(buffer) == expected(rollout[:7])

    def test_changing_a_stored_entry_does_not(self):
        buffer = filled(collect(0, 30))
        first = buffer.sample()
        buffer[first["index"]] = buffer[first["index"]].set("age", first["age"] + 1)
        assert sorted(torch.cat([first, *buffer])[ROW].tolist()) == list(range(30))


@pytest.mark.slow
class TestShuffling:
    def passes(self, sampler=None, **kwargs):
        buffer = filled(collect(3, 10).reshape(-1), sampler=sampler, **kwargs)
        torch.seed()
        return [orders(buffer), orders(buffer)]

    def test_a_seed_or_a_generator_repeats_it(self):
        first = self.passes(TrajectorySampler(seed=1))
        assert first[0] != first[1] and first != self.passes(TrajectorySampler(seed=2))
        assert first == self.passes(TrajectorySampler(generator=torch.Generator().manual_seed(1)))
        assert first == self.passes(generator=torch.Generator().manual_seed(1))

    def test_by_default_torch_s_seed_does(self):
        found = []
        for seed in (1, 1, 2):
            buffer = filled(collect(3, 10).reshape(-1))
            torch.manual_seed(seed)
            found.append(orders(buffer))
        assert found[0] == found[1] != found[2]

    @pytest.mark.parametrize("batch_size", [2, 7])
    def test_prefetching_keeps_passes_apart(self, batch_size):
        rollout = collect(4, 20).reshape(-1)
        buffer = filled(rollout, prefetch=3, batch_size=batch_size)
        for _ in range(10):
            assert drawn(buffer) == expected(rollout)

    def test_a_plain_replay_buffer_and_a_batch_size_that_changes(self):
        rollout = collect(3, 10).reshape(-1)
        buffer = ReplayBuffer(storage=LazyTensorStorage(30), sampler=TrajectorySampler())
        buffer.extend(rollout)
        assert drawn([buffer.sample(6), buffer.sample(100)]) == expected(rollout)
        assert buffer.sampler.ran_out


def by_state_dict(buffer, fresh, path):
    file = io.BytesIO()
    torch.save(buffer.state_dict(), file)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return fresh


def by_dumps(buffer, fresh, path):
    buffer.dumps(path)
    buffer.dumps(path)  # a second save goes over the first
    fresh.loads(path)
    return fresh


def by_pickle(buffer, fresh, path):
    return pickle.loads(pickle.dumps(buffer))


def by_deepcopy(buffer, fresh, path):
    return copy.deepcopy(buffer)


@pytest.mark.parametrize("restore", [by_state_dict, by_dumps, by_pickle, by_deepcopy])
@pytest.mark.slow
class TestSaving:
    @pytest.mark.parametrize("drawn_before", [0, 2, "all"])
    def test_at_any_point_of_a_pass(self, restore, drawn_before, tmp_path):
        def build(*writes, seed):
            sampler = TrajectorySampler(3, seed=seed)
            return filled(*writes, sampler=sampler, storage=LazyTensorStorage(37))

        rollout = collect(0, 50)
        buffer = build(*rollout.split(25), seed=1)
        seen = (
            list(buffer)
            if drawn_before == "all"
            else [buffer.sample() for _ in range(drawn_before)]
        )
        twin = restore(buffer, build(seed=2), tmp_path)
        rest = list(twin)
        assert orders(rest) == orders(buffer) and orders(twin) == orders(buffer)
        assert drawn(rest if drawn_before == "all" else seen + rest) == expected(rollout[13:], 3)

    @pytest.mark.parametrize("ndim", [1, 2])
    @pytest.mark.parametrize("kept", [[IDS], []], ids=["ids", "no ids"])
    def test_an_episode_that_it_cut_off_is_never_joined(self, restore, ndim, kept, tmp_path):
        def steps(first):
            """Two steps of trajectory 0, as every fresh collector numbers its first."""
            entries = {ROW: torch.arange(first, first + 2), DONE: torch.zeros(2, 1).bool()}
            rows = TensorDict({**entries, IDS: torch.zeros(2).long()}, [2]).select(ROW, DONE, *kept)
            return rows.unsqueeze(0) if ndim == 2 else rows

        def build():
            return filled(storage=LazyTensorStorage(7, ndim=ndim))

        buffer = build()
        for first in (0, 4):
            buffer.extend(steps(first))
            buffer.extend(steps(first + 2))
            buffer = restore(buffer, build(), tmp_path / str(first))
        assert drawn(buffer) == [[1, 2, 3], [4, 5, 6, 7]]
        buffer.extend(steps(8))
        assert drawn(buffer) == [[3], [4, 5, 6, 7], [8, 9]]


@pytest.mark.slow
class TestState:
    @pytest.mark.parametrize("restore", [by_state_dict, by_dumps])
    @pytest.mark.parametrize("reverse", [False, True])
    def test_it_and_the_stock_sampler_load_each_other_s(self, restore, reverse, tmp_path):
        samplers = [SamplerWithoutReplacement(), TrajectorySampler()][:: -1 if reverse else 1]
        buffer = filled(collect(0, 30), sampler=samplers[0])
        buffer.sample()
        twin = restore(buffer, filled(sampler=samplers[1]), tmp_path)
        assert sorted(torch.cat(list(twin))[ROW].tolist()) == list(range(30))

    def test_format_1(self):
        buffer = filled(collect(0, 5).set(DONE, torch.zeros(5, 1).bool()), batch_size=2)
        numbers = {"rows": [4, 2, 3, 0, 1], "stops": [1, 3, 5], "stamp": [5, 5], "seams": [5]}
        state = {name: torch.tensor(values) for name, values in numbers.items()}
        buffer.sampler.load_state_dict({"format_version": 1, "slice_len": 0, "next": 1, **state})
        assert orders(buffer) == [[2, 3], [0, 1]]

    @pytest.mark.parametrize(
        ("change", "words"),
        [
            ({"format_version": 2}, "format 2"),
            ({"slice_len": 3}, "saved with slice_len=3"),
            ({"next": 99}, "damaged"),
            ({"stops": None}, "damaged"),
        ],
    )
    def test_bad_state_changes_nothing(self, change, words):
        rollout = collect(0, 30)
        buffer = filled(rollout)
        first = buffer.sample()
        with pytest.raises(ValueError, match=words):
            buffer.sampler.load_state_dict({**buffer.sampler.state_dict(), **change})
        assert drawn([first, *buffer]) == expected(rollout)


class TestErrors:
    @pytest.mark.parametrize(
        ("name", "values"),
        [
            ("slice_len", [0, -1, True, 2.5, float("nan"), "4"]),
            ("seed", [-1, 0.5]),
            ("generator", [3]),
            ("traj_key", [3, ()]),
            ("end_key", [None]),
        ],
    )
    def test_arguments(self, name, values):
        for value in values:
            with pytest.raises((TypeError, ValueError), match=f"^{name}"):
                TrajectorySampler(**{name: value})

    def test_a_seed_and_a_generator(self):
        with pytest.raises(ValueError, match="not both"):
            TrajectorySampler(seed=0, generator=torch.Generator())

    def test_nothing_says_where_trajectories_end(self):
        with pytest.raises(
            KeyError, match=r"Store \('collector', 'traj_ids'\) or \('next', 'done'\)"
        ):
            filled(collect(0, 9).select("observation", ROW)).sample()

    def test_interleaved_rows_without_ids(self):
        rows = collect(3, 10).transpose(0, 1).reshape(-1).exclude("collector")
        with pytest.raises(KeyError, match=r"interleaved.*needs \('collector', 'traj_ids'\)"):
            filled(rows).sample()

    @pytest.mark.parametrize("name", ["traj_key", "end_key"])
    def test_a_named_key_that_is_not_stored(self, name):
        with pytest.raises(KeyError, match=f"no 'mine', the sampler's {name}"):
            filled(collect(0, 9), sampler=TrajectorySampler(**{name: "mine"})).sample()

    @pytest.mark.parametrize("storage", [LazyTensorStorage, ListStorage])
    def test_rows_that_are_whole_sequences(self, storage):
        with pytest.raises(ValueError, match=r"several steps.*reshape\(-1\)"):
            filled(collect(3, 4), storage=storage(10)).sample()

    def test_an_empty_buffer(self):
        with pytest.raises(RuntimeError, match="empty"):
            filled().sample()

    def test_a_writer_that_loses_the_order(self):
        with pytest.raises(ValueError, match="time order"):
            filled(collect(0, 9), writer=TensorDictMaxValueWriter(rank_key="age")).sample()

    def test_a_collate_function_that_changes_the_rows(self):
        with pytest.raises(ValueError, match="cannot be marked"):
            filled(collect(0, 9), collate_fn=lambda rows: rows.unsqueeze(0)).sample()


def test_a_recurrent_target_network_carries_nothing_from_one_slice_into_the_next():
    memory = GRUModule(3, 4, in_key="observation", out_key="memory")
    head = QValueActor(torch.nn.Linear(4, 2), in_keys=["memory"], action_space="categorical")
    env = tiny.Walk(2).append_transform(InitTracker())
    env.append_transform(memory.make_tensordict_primer())
    actor = TensorDictSequential(memory, head)
    rows = next(iter(Collector(env, actor, frames_per_batch=24))).reshape(-1)
    minibatch = filled(rows, sampler=TrajectorySampler(slice_len=3), batch_size=12).sample()
    loss = DQNLoss(actor, action_space="categorical", reduction="none", delay_value=False)
    bounds = [*minibatch["is_init"].flatten().nonzero().flatten().tolist(), len(minibatch)]
    apart = [loss(minibatch[start:stop].clone())["loss"] for start, stop in pairwise(bounds)]
    assert len(apart) > 2
    torch.testing.assert_close(loss(minibatch)["loss"], torch.cat(apart))
