"""Graphs, host synchronisations and TF32.

Whenever Python reads a number from a GPU, it waits until all the GPU's work is done. A traced
update does so only where the loss branches on a tensor, and when it is checked against the eager
call. With all data on the GPU, the other hooks wait as follows.

- ``RolloutValueHook``: 10 times for a rollout with two epochs, however many rows it has.
- ``EpochValueHook``: up to 16 times for such a rollout.
- ``InLossValueHook``: several times for each minibatch.
- ``LogProbCheckHook``: 6 times for each rollout.
- ``ThrottledOptimizerHook``: up to twice for each rollout.
- ``TargetKLHook``: once for each minibatch, since it decides whether the update is made.
"""

import collections
import contextlib
import copy
import inspect
import threading
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.data import Unbounded
from torchrl.modules import AdditiveGaussianModule

from tests.devices import programs
from tests.devices.programs import CPU, Placement, same
from tests.off_policy import add
from torchrl_ext import (
    EpochValueHook,
    FastUpdate,
    FastUpdateHook,
    LogProbCheckHook,
    RolloutValueHook,
    TargetSyncHook,
    ThrottledOptimizerHook,
    check_log_probs,
)
from torchrl_ext.common.devices import Graph


@contextlib.contextmanager
def counting_syncs(gpu):
    """Count them by the package's innermost folder on the stack, or under None."""
    counts = collections.Counter()

    def note(message, *details):
        if "synchronizing" in str(message):
            modules = (
                x.f_globals["__name__"] for x, _ in traceback.walk_stack(inspect.currentframe())
            )
            ours = (x.split(".")[1] for x in modules if x.startswith("torchrl_ext."))
            counts[next(ours, None)] += 1

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = note
        gpu.set_sync_debug_mode("warn")
        try:
            yield counts
        finally:
            gpu.set_sync_debug_mode("default")


@pytest.fixture
def launches(monkeypatch):
    made, launch = [], Graph.__call__
    monkeypatch.setattr(Graph, "__call__", lambda graph: made.append(graph) or launch(graph))
    return made


def regression(device, guards=0, fast=True, steps=8):
    """Make some updates of a noisy loss, and return what makes one more, and the weights."""
    torch.manual_seed(0)
    network = nn.Linear(3, 1).to(device)
    optimizer = torch.optim.Adam(network.parameters(), lr=0.1)
    batch = TensorDict(x=torch.randn(8, 3), batch_size=[8]).to(device)

    def loss(batch):
        error = network(batch["x"]) - torch.rand_like(batch["x"]) * torch.tensor(0.5)
        return error.square().mean() if not guards or error.abs().max() < 100 else error.sum()

    def eagerly(batch):
        loss(batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    update = FastUpdate(loss, optimizer) if fast else eagerly
    for _ in range(steps):
        update(batch)
        optimizer.param_groups[0]["lr"] *= 0.8
    return lambda: update(batch), list(network.parameters())


@pytest.mark.parametrize("guards", [0, 1])
def test_an_update_is_two_graphs_unless_a_guard_divides_it(guards, gpu, device, launches):
    update, weights = regression(device, guards)
    same(weights, regression(device, guards, fast=False)[1])
    launches.clear()
    with counting_syncs(gpu) as counts:
        update()
    assert (len(launches), counts.total()) == (2 + guards, guards)


def updated(device, network, loss, fast, batches):
    """The weights after an update on each of the batches."""
    optimizer = torch.optim.SGD(network.to(device).parameters(), lr=0.1)
    update = FastUpdate(loss, optimizer)
    for x in batches:
        batch = TensorDict(x=x, batch_size=len(x)).to(device)
        if fast:
            update(batch)
        else:
            loss(batch).backward()
            optimizer.step()
            optimizer.zero_grad()
    return list(network.parameters())


@pytest.mark.filterwarnings("error:.*(runs eagerly|without a CUDA graph)")
def test_gaussian_exploration_is_captured_and_draws_torch_s_numbers(gpu, device, launches):
    def weights(fast):
        torch.manual_seed(0)
        actor = TensorDictModule(nn.Linear(3, 2), ["x"], ["action"])
        noise = AdditiveGaussianModule(Unbounded(2, device=device), mean=0.5, std=2, device=device)

        def loss(batch):
            jitter = torch.normal(1.0, batch["x"][:, :2].abs())
            return (noise(actor(batch.copy()))["action"] * jitter).square().mean()

        return updated(device, actor, loss, fast, torch.rand(8, 4, 3))

    same(weights(True), weights(False))
    assert len(launches) >= 6


@pytest.mark.filterwarnings("error:.*(runs eagerly|without a CUDA graph)")
def test_a_backward_pass_is_captured_in_a_thread_that_has_never_run_it(gpu, device, launches):
    network = nn.Conv1d(1, 1, 2)
    arguments = device, network, lambda batch: network(batch["x"]).square().mean(), True
    with ThreadPoolExecutor(1) as thread:
        thread.submit(updated, *arguments, torch.rand(4, 2, 1, 3)).result()
    assert len(launches) >= 2


def test_a_replay_does_not_index_past_a_guard_that_fails(gpu, device):
    def weights(fast):
        torch.manual_seed(0)
        table = nn.Linear(3, 1, bias=False)

        def loss(batch):
            if (batch["x"] < 3).all():
                return table.weight[0].gather(0, batch["x"]).square().sum()
            return table.weight.sum()

        return updated(device, table, loss, fast, torch.tensor([[0, 1]] * 5 + [[0, 7], [2, 1]]))

    same(weights(True), weights(False))


def test_a_trainers_updates_do_not_wait_for_the_host(gpu, device, launches):
    trainer = programs.dqn(Placement(device, CPU, device), rollouts=1, rows=24)
    hooks = ThrottledOptimizerHook(train_freq=1), TargetSyncHook(2, "updates"), FastUpdateHook()
    seen = []
    with counting_syncs(gpu) as counts:
        trainer.register_op(
            "post_optim", lambda: seen.append((len(launches), counts["trace"], counts["update"]))
        )
        add(trainer, *hooks).train()
    # Of 24, two come before the trace, five are audits, and one comes before the step's graph.
    assert torch.tensor(seen).diff(dim=0).tolist().count([2, 0, 0]) >= 16


@pytest.mark.parametrize(
    ("make", "hooks", "most"),
    [
        (programs.ppo, [RolloutValueHook, LogProbCheckHook], 16),
        (programs.ppo, [EpochValueHook], 16),
        (programs.dqn, [lambda: ThrottledOptimizerHook(train_freq=4)], 2),
    ],
)
def test_the_hooks_wait_a_fixed_few_times_for_each_rollout(make, hooks, most, gpu, device):
    def waits(rows):
        trainer = make(Placement(device, device, device), programs.stock, rollouts=2, rows=rows)
        add(trainer, *[make_hook() for make_hook in hooks])
        with counting_syncs(gpu) as counts:
            trainer.register_op("pre_steps_log", lambda batch: counts.clear())
            trainer.train()
        return counts

    few, many = waits(9), waits(18)
    assert few.total() - few[None] == many.total() - many[None] <= most


def test_a_failed_capture_says_so_and_leaves_torch_usable(gpu, device, monkeypatch):
    build, stream = Graph.__init__, gpu.current_stream(device)
    read_back = torch.ones(1, device=device).item

    monkeypatch.setattr(
        Graph, "__init__", lambda x, place, calls: build(x, place, [*calls, read_back])
    )
    with pytest.warns(UserWarning, match="without a CUDA graph.*capture failed") as caught:
        weights = regression(device)[1]
    assert len(caught) == 2  # once for the loss and once for the optimizer
    assert gpu.current_stream(device) == stream
    same(weights, regression(device, fast=False)[1])


def test_another_thread_may_read_from_the_device_during_a_capture(gpu, device):
    total, other, read = torch.zeros(1, device=device), torch.ones(1, device=device), []

    def meanwhile():
        thread = threading.Thread(target=lambda: read.append(other.item()))
        thread.start()
        thread.join()

    graph = Graph(device, [meanwhile, lambda: total.add_(1)])
    graph()
    graph()
    assert (read, total.item()) == ([1], 2)


def test_nothing_is_captured_beside_a_collectors_thread(gpu, device, launches):
    where = Placement(device, CPU, CPU)
    buffer = programs.make_buffer(where, 100)

    def collect(policy, where, **settings):
        return programs.stock(copy.deepcopy(policy), where, replay_buffer=buffer, **settings)

    trainer = programs.dqn(where, collect, replay_buffer=buffer, async_collection=True)
    add(trainer, ThrottledOptimizerHook(train_freq=4), FastUpdateHook())
    programs.trained(trainer)
    assert launches == []


@pytest.mark.parametrize(
    ("matmul", "convolution", "layer", "caught"),
    [
        ("ieee", "tf32", nn.Identity(), True),
        ("tf32", "ieee", nn.Identity(), False),
        ("ieee", "tf32", nn.Conv1d(1, 1, 1), False),
        ("ieee", "ieee", nn.Conv1d(1, 1, 1), True),
    ],
)
def test_the_ratio_check_allows_for_tf32_only_where_it_is_on(
    matmul, convolution, layer, caught, gpu, device, request
):
    for part, value in (
        (torch.backends.cuda.matmul, matmul),
        (torch.backends.cudnn.conv, convolution),
    ):
        request.addfinalizer(partial(setattr, part, "fp32_precision", part.fp32_precision))
        part.fp32_precision = value
    layers = nn.Unflatten(-1, (1, 8)), layer, nn.Flatten()
    actor = programs.make_actor(torch.distributions.Categorical, *layers).to(device)
    with torch.no_grad():
        rollout = actor(TensorDict(observation=torch.randn(64, 3), batch_size=[64]).to(device))
    assert check_log_probs(actor, rollout)
    rollout["action_log_prob"] += 0.002
    assert check_log_probs(actor, rollout).ok != (caught or not gpu.is_tf32_supported())


def test_a_misplaced_tensor_is_an_error(device):
    trainer = add(programs.ppo(Placement(device)), RolloutValueHook())
    trainer.register_op("post_loss", lambda batch: batch["advantage"] + torch.zeros(8, 1))
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        trainer.train()
