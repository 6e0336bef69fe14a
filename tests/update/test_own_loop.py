"""FastUpdate, against the update that one would write by hand."""

import warnings
from functools import partial

import pytest
import torch
from tensordict import NonTensorData, TensorDict
from torch import nn
from torchrl.modules import GRUModule, LSTMModule

from torchrl_ext import FastUpdate
from torchrl_ext.trace.tape import Tape

OPTIMIZERS = {"Adam": torch.optim.Adam, "SGD": lambda params, lr: torch.optim.SGD(params, lr, 0.9)}


def fit(fast, kind="Adam", clip_norm=0.3, whole=False, before=lambda network, batch: None):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.1), nn.Tanh(), nn.Linear(8, 1))
    optimizer, weight, logs = OPTIMIZERS[kind](network.parameters(), 0.02), 0.1, []
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, 20)

    def loss(batch):
        error = network(batch["x"]) - batch["y"]
        batch["priority"] = error.detach().abs()
        parts = TensorDict(loss_fit=error.square().mean(), loss_bias=weight * error.mean())
        return parts["loss_fit"] if whole else parts.set("error", error.max())

    def by_hand(batch):
        optimizer.zero_grad()
        parts = TensorDict(loss=loss(batch)) if whole else loss(batch)
        sum(value for key, value in parts.items() if key != "error").backward()
        norm = nn.utils.clip_grad_norm_(network.parameters(), clip_norm or torch.inf)
        optimizer.step()
        return parts.detach().set("grad_norm", norm)

    update = FastUpdate(loss, optimizer, clip_norm=clip_norm) if fast else by_hand
    for step in range(24):
        batch = TensorDict(x=torch.randn(6, 3), y=torch.randn(6, 1), batch_size=[6])
        weight = 0.1 if step < 12 else 2.0
        before(network, batch)
        logs.append((update(batch).to_dict(), batch["priority"]))
        schedule.step()
    return logs, list(network.parameters())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("settings", [{}, {"kind": "SGD"}, {"clip_norm": None, "whole": True}])
def test_metrics_and_weights_are_those_of_the_loop_by_hand(settings, monkeypatch):
    replays, replay = [], Tape.replay
    monkeypatch.setattr(Tape, "replay", lambda *args: replays.append(1) or replay(*args))
    torch.testing.assert_close(fit(True, **settings), fit(False, **settings))
    assert len(replays) >= 20


@pytest.mark.filterwarnings("error")
def test_gradients_that_other_code_has_left_are_cleared_first():
    def before(network, batch):
        network[0].bias.sum().backward()

    torch.testing.assert_close(fit(True, before=before), fit(False, before=before))


def test_an_update_that_cannot_be_traced_is_eager_and_the_same():
    def before(network, batch):
        batch["note"] = NonTensorData("text", batch_size=[6])

    with pytest.warns(
        UserWarning, match="FastUpdate: the loss runs eagerly.*not a plain"
    ) as caught:
        got = fit(True, before=before)
    torch.testing.assert_close(got, fit(False, before=before))
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("words", "change"),
    [
        ("module or a function", {"loss": None}),
        ("group_optimizers", {"optimizer": []}),
        *[("clip_norm must", {"clip_norm": limit}) for limit in (0, float("nan"), "1e-1", True)],
        ("must be a TensorDict", {"batch": {}}),
        (r"\['error'\].*starts with 'loss'", {"loss": lambda batch: TensorDict(error=1.0)}),
        ("returned a tuple. Return one", {"loss": lambda batch: (torch.ones(()), torch.ones(()))}),
        ("returned a NoneType", {"loss": lambda batch: None}),
    ],
)
def test_bad_input_is_refused(words, change):
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), 0.1)
    arguments = {"loss": print, "optimizer": optimizer, "batch": TensorDict()} | change
    batch = arguments.pop("batch")
    with pytest.raises((TypeError, ValueError, KeyError), match=words):
        FastUpdate(**arguments)(batch)


def squares(memory, batch):
    return memory(batch)["out"].square().mean()


def last_state(memory, batch):
    """The gradient that reaches the layer is a constant."""
    return memory(batch)["next", memory.in_keys[-2]].sum() / 50


def gradient_penalty(memory, batch):
    inputs = batch["x"].clone().requires_grad_()
    outputs = memory(batch.copy().set("x", inputs))["out"].sum()
    return torch.autograd.grad(outputs, inputs, create_graph=True)[0].square().mean()


def shared(memory, batch):
    """Three heads on the same input, of which one changes its features in place."""
    first = memory(batch.copy())["out"].detach().add_(1)
    return (first * memory(batch.copy())["out"] + memory(batch.copy())["out"]).mean()


def not_shared(memory, batch):
    """Each call differs from the one before: in the grad mode, the input, and its contents."""
    with torch.no_grad():
        total = memory(batch.copy())["out"]
    total = total * memory(batch.copy())["out"]
    other = batch.copy().set("x", batch["x"] * 2)
    total = total + memory(other.copy())["out"]
    other["x"].add_(1)
    return (total * memory(other)["out"]).mean()


@pytest.mark.parametrize("kind", [GRUModule, LSTMModule])
@pytest.mark.parametrize("objective", [squares, last_state, gradient_penalty, shared, not_shared])
@pytest.mark.slow
def test_a_recurrent_layer_s_gradients_are_torchrl_s(kind, objective):
    weights, said = [], []
    for fast in (False, True):
        torch.manual_seed(0)
        memory = kind(3, 4, 2, in_key="x", out_key="out", default_recurrent_mode=True)
        optimizer = torch.optim.SGD(memory.parameters(), 0.5)
        update = FastUpdate(partial(objective, memory), optimizer)
        for step in range(8):
            states = {key: torch.randn(2, 5, 2, 4) for key in memory.in_keys[1:-1]}
            batch = TensorDict(states, [2, 5]).set("x", torch.randn(2, 5, 3))
            batch["is_init"] = torch.rand(2, 5, 1) < 0.4 * (step != 6)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                update(batch) if fast else objective(memory, batch).backward()
            said += caught
            optimizer.step()
            optimizer.zero_grad()
        weights.append(list(memory.parameters()))
    torch.testing.assert_close(*weights)
    assert len(said) == (objective is gradient_penalty)


def test_a_recurrent_layer_that_raises_while_it_is_recorded_leaves_torch_as_it_was():
    memory = GRUModule(3, 4, in_key="x", out_key="out", default_recurrent_mode=True)
    update = FastUpdate(partial(shared, memory), torch.optim.SGD(memory.parameters(), 0.5))

    def batch(features):
        return TensorDict(x=torch.ones(5, features), is_init=torch.ones(5, 1) > 0, batch_size=[5])

    for _ in range(2):  # the second is recorded
        with pytest.raises(RuntimeError, match="size"):
            update(batch(2))
    assert not torch.overrides.has_torch_function([torch.ones(1)])
    for _ in range(4):
        update(batch(3))
    assert update.fallback_reason is None


def test_ctrl_c_within_a_recurrent_layer_that_is_recorded_leaves_torch_as_it_was(monkeypatch):
    memory = GRUModule(3, 4, in_key="x", out_key="out", default_recurrent_mode=True)
    update = FastUpdate(partial(shared, memory), torch.optim.SGD(memory.parameters(), 0.5))
    batch = TensorDict(x=torch.ones(5, 3), is_init=torch.ones(5, 1) > 0, batch_size=[5])

    def interrupt(*arguments):
        raise KeyboardInterrupt

    update(batch)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch._VF, "gru", interrupt, raising=False)  # noqa: SLF001
        update(batch)
    assert not torch.overrides.has_torch_function([torch.ones(1)])
    for _ in range(4):
        update(batch)
    assert update.fallback_reason is None
