import pytest
import torch
from torchrl.envs import set_exploration_type

from torchrl_ext import EpochValueHook, RolloutValueHook

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with set_exploration_type(None):  # stock asynchronous collection can leave another behind
        yield


@pytest.fixture(params=[RolloutValueHook, EpochValueHook], ids=["rollout", "epoch"])
def hook(request):
    return request.param


@pytest.fixture
def due(hook):
    """Map an epoch to the one whose critic should have given it its advantages."""
    return lambda epoch: epoch.first if hook is RolloutValueHook else epoch
