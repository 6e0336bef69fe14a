import random

import pytest
import torch

from tests import oracles
from tests.oracles import close
from torchrl_ext.value.scan import gae_scan


@pytest.fixture(params=["numpy", "torch"])
def scan(request):
    def run(*signals, gamma, lmbda, time_dim):
        if request.param == "torch":
            gamma = torch.tensor(gamma, dtype=torch.float64)
        return gae_scan(*signals, gamma=gamma, lmbda=lmbda, time_dim=time_dim)

    return run


def signals(*shape, p_done=0.1, dtype=torch.float32):
    done = torch.rand(shape) < p_done
    return *torch.randn(3, *shape).to(dtype), done, done & (torch.rand(shape) < 0.5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float64, 1e-12)])
def test_agrees_with_the_definition_over_shapes_and_done_patterns(scan, dtype, tolerance):
    rng = random.Random(0)
    for _ in range(150):
        before, after = ([rng.randint(1, 3) for _ in range(rng.randint(0, 2))] for _ in range(2))
        steps = rng.choice([1, 2, 15, 16, 17, 32, 33, rng.randint(1, 70)])
        data = signals(*before, steps, *after, p_done=rng.choice([0, 0.05, 0.5, 1]), dtype=dtype)
        gamma, lmbda = (rng.choice([0.0, 1.0, rng.random(), 0.95]) for _ in range(2))
        advantage, target = scan(*data, gamma=gamma, lmbda=lmbda, time_dim=len(before))
        expected = oracles.gae(*data, gamma, lmbda, len(before))
        assert advantage.dtype == target.dtype == dtype
        close(advantage, expected, tolerance)
        close(target, expected + data[1], tolerance)


def test_lambda_0_is_the_td_error(scan):
    reward, value, next_value, _, terminated = data = signals(3, 40)
    advantage, _ = scan(*data, gamma=0.9, lmbda=0.0, time_dim=1)
    close(advantage, reward + 0.9 * next_value * ~terminated - value)


def test_lambda_1_is_the_monte_carlo_return(scan):
    reward, path = torch.randn(40), torch.randn(41)
    last = torch.arange(40) == 39
    _, target = scan(reward, path[:-1], path[1:], last, last, gamma=0.9, lmbda=1.0, time_dim=0)
    close(target, [(reward[t:] * 0.9 ** torch.arange(40 - t)).sum() for t in range(40)])


@pytest.mark.parametrize("width", [1, 3])
def test_a_terminated_step_ends_the_sum_and_its_next_value_is_not_read(scan, width):
    reward, value, next_value, terminated, _ = signals(2, 40, width)
    next_value[terminated] = torch.nan
    data = reward, value, next_value, torch.zeros_like(terminated), terminated
    close(scan(*data, gamma=0.9, lmbda=0.8, time_dim=1)[0], oracles.gae(*data, 0.9, 0.8, 1))


def test_strided_and_expanded_inputs(scan):
    reward, value, next_value, done, terminated = (x.T[:, ::2] for x in signals(70, 3))
    data = reward, value, next_value, done[:1].expand(3, -1), terminated
    close(scan(*data, gamma=0.9, lmbda=0.8, time_dim=1)[0], oracles.gae(*data, 0.9, 0.8, 1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_accumulates_in_float32(scan, dtype):
    # Added up in either half type, ones stall at 2048 or sooner.
    one, never = torch.ones(4096, dtype=dtype), torch.zeros(4096, dtype=torch.bool)
    advantage, _ = scan(one, one * 0, one * 0, never, never, gamma=1.0, lmbda=1.0, time_dim=0)
    assert torch.equal(advantage, torch.arange(4096, 0, -1).to(dtype))
    assert advantage.dtype == dtype


def test_gradients_match_finite_differences():
    *reals, done, terminated = signals(2, 9, dtype=torch.float64)
    inputs = [x.clone().requires_grad_() for x in (*reals, *torch.rand(2, dtype=torch.float64))]
    assert torch.autograd.gradcheck(
        lambda r, v, n, gamma, lmbda: gae_scan(
            r, v, n, done, terminated, gamma=gamma, lmbda=lmbda, time_dim=1
        ),
        inputs,
    )


def test_other_devices_need_no_copy_to_the_host():
    data = [x.to("meta") for x in signals(2, 9)]  # meta tensors have no data to copy
    advantage, _ = gae_scan(*data, gamma=0.9, lmbda=0.8, time_dim=1)
    assert (advantage.device.type, advantage.shape) == ("meta", (2, 9))
