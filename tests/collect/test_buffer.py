"""A rollout's arrays are its own, and hold what each step gave."""

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl import data, envs

from tests import gyms
from tests.collect.setups import boxes, noisy, under
from tests.collect.test_hook import compare
from torchrl_ext import VectorCollector


@pytest.mark.parametrize(
    "make_env",
    [lambda: gyms.vector(actions="box"), lambda: gyms.native(gyms.vector(actions="box")), boxes],
    ids=["in step", "with a backlog", "TorchRL's"],
)
def test_a_rollout_that_is_kept_is_never_overwritten(make_env):
    collector = VectorCollector(make_env(), noisy(), frames_per_batch=6, on_policy=False)
    kept, copies = [], []
    for _ in range(4):
        kept.append(collector.next())
        copies.append(kept[-1].clone())
    assert all((rollout == copy).all() for rollout, copy in zip(kept, copies, strict=True))
    assert not kept[2]["action"].equal(kept[3]["action"])


def test_a_state_that_starts_as_an_integer_keeps_its_fractions():
    counter = TensorDictModule(lambda count: count + 0.5, ["count"], [("next", "count")])
    primer = envs.TensorDictPrimer(count=data.Unbounded((1,), dtype=torch.int64))
    counter.make_tensordict_primer = lambda: primer
    env = gyms.vector(1, actions="box", chance=0)
    collector = VectorCollector(env, TensorDictSequential(counter, noisy()), frames_per_batch=3)
    assert collector.next()["count"].flatten().tolist() == [0, 0.5, 1]


@pytest.mark.slow
def test_the_policy_and_the_transforms_around_a_parallel_env_are_traced():
    make_env = under(envs.RewardSum, envs.InitTracker, env=lambda: envs.ParallelEnv(2, boxes))
    said = compare(make_env, noisy)
    assert "the policy is traced" in said and "the transform is traced" in said
