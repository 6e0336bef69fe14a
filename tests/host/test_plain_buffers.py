"""The private names by which a plain replay buffer is watched and sampled."""

import pytest
import torch
from tensordict import TensorDict
from torchrl import data
from torchrl.envs import Transform

from tests import tiny
from torchrl_ext.common.assumptions import Assumptions
from torchrl_ext.host.buffers import PLAIN_BUFFER_ATTRIBUTES, draw_index
from torchrl_ext.update.direct import DirectAccess


def filled(**settings):
    buffer = data.TensorDictReplayBuffer(storage=data.LazyTensorStorage(20), **settings)
    buffer.extend(tiny.random_rollout(7))
    return buffer


CHANGES = {
    "a transform": lambda buffer: buffer.append_transform(Transform()),
    "another sampler": lambda buffer: buffer.set_sampler(data.RandomSampler()),
    "another storage": lambda buffer: buffer.set_storage(data.LazyTensorStorage(20)),
    "another writer": lambda buffer: buffer.set_writer(data.TensorDictRoundRobinWriter()),
    "a second buffer": lambda buffer: data.TensorDictReplayBuffer(storage=buffer.storage),
    "the buffer's method": lambda buffer: setattr(buffer, "sample", print),
    "the storage's method": lambda buffer: setattr(buffer.storage, "set", print),
}


@pytest.mark.parametrize("change", CHANGES)
def test_using_a_buffer_keeps_its_attributes_and_changing_it_does_not(change):
    buffer, assumptions = filled(), Assumptions(*PLAIN_BUFFER_ATTRIBUTES)
    assert not assumptions.hold(buffer)
    assumptions.note(buffer)
    buffer.extend(tiny.random_rollout(3))
    buffer.sample(2)
    assert assumptions.hold(buffer)
    CHANGES[change](buffer)
    assert not assumptions.hold(buffer)


@pytest.mark.parametrize("sampler", [data.RandomSampler, data.SamplerWithoutReplacement])
def test_the_drawn_rows_are_those_that_the_buffer_would_sample(sampler):
    ours, stock = (
        filled(sampler=sampler(), generator=torch.Generator().manual_seed(1)) for _ in range(2)
    )
    for _ in range(3):
        assert draw_index(ours, 5).tolist() == stock.sample(5)["index"].tolist()


def test_groups_of_agents_are_stored_and_sampled_as_the_buffer_would():
    def rollout():
        inner = TensorDict(x=torch.rand(2, 4, 3, 2, 1), batch_size=[2, 4, 3, 2])
        agents = TensorDict(inner=inner, y=torch.rand(2, 4, 3), batch_size=[2, 4, 3])
        return TensorDict(next={"agents": agents}, batch_size=[2, 4])

    access, samples = DirectAccess(), []
    for is_direct in (True, False):
        torch.manual_seed(0)
        buffer = data.TensorDictReplayBuffer(storage=data.LazyTensorStorage(20))
        buffer.extend(rollout().reshape(-1))
        access.extend(buffer, rollout()) if is_direct else buffer.extend(rollout().reshape(-1))
        samples.append(access.sample(buffer, 9) if is_direct else buffer.sample(9))
    ours, stock = samples
    assert all(ours[key].shape == value.shape for key, value in stock.items(True))
    assert (ours == stock).all()
