"""A shortcut that fails gives way to the next plainer one: machine code, the tape, eager."""

import sys
import threading
import warnings
from functools import partial

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.nn import functional

from torchrl_ext import FastUpdate
from torchrl_ext.common.trials import fault_of
from torchrl_ext.host.operators import aten
from torchrl_ext.trace import tape as tapes
from torchrl_ext.trace.binding import bind_plainly
from torchrl_ext.trace.native import operators
from torchrl_ext.trace.record import TensorRef, Untraceable
from torchrl_ext.trace.recorder import recording
from torchrl_ext.trace.tape import Tape

pytestmark = pytest.mark.filterwarnings("error", "ignore:.*(MaskedTensors|quantized tensor)")


def recorded(function, *given):
    with recording() as record:
        outputs = function(*given)
    return Tape(record, list(map(TensorRef, given)), dict(enumerate(outputs)))


def replayed(tape, *given):
    assert tape.replay(given) == tape.path
    return [output.clone() for output in tape.outputs.values()]


def raising(*arguments):
    raise OSError("it is broken")


FAULTS = {
    "is wrong": lambda step: [partial(step.results[0].fill_, 7)],
    "does nothing": lambda step: [int],
    "raises": lambda step: [raising],
    "cannot be bound": raising,
    "warns": lambda step: [partial(warnings.warn, "slow"), *bind_plainly(step, False)],
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_binding_gives_way_to_the_operator_itself(fault, monkeypatch):
    def function(x):
        return [(x + 1).exp() * torch.rand(3)]

    monkeypatch.setattr(tapes, "bind", FAULTS[fault])
    tape, x = recorded(function, torch.rand(3)), torch.rand(3)
    torch.manual_seed(1)
    [got] = replayed(tape, x)
    torch.manual_seed(1)
    assert torch.equal(got, function(x)[0])


@pytest.mark.parametrize("fault", ["is wrong", "raises", "warns"])
def test_a_recording_that_cannot_be_repeated_is_refused_and_leaves_no_mark(fault, monkeypatch):
    total = torch.zeros(3)

    def faulty(step, mode=False):
        return FAULTS[fault](step) if step.op is aten.exp.default else bind_plainly(step, mode)

    monkeypatch.setattr(tapes, "bind", faulty)
    monkeypatch.setattr(tapes, "bind_plainly", faulty)
    with pytest.raises(Untraceable, match="cannot be repeated"):
        recorded(lambda x: [total.add_(x).exp()], torch.ones(3))
    assert total.tolist() == [1, 1, 1]


@pytest.mark.parametrize("kind", ["autograd's zeros", "wrapper", "quantized"])
def test_a_tensor_that_is_not_plain_memory_is_refused(kind):
    weight = torch.ones(3, requires_grad=True)
    masked = torch.masked.masked_tensor(torch.ones(3), torch.ones(3, dtype=torch.bool))
    functions = {
        "autograd's zeros": lambda x: torch.autograd.grad(weight.sgn(), weight, x),
        "wrapper": lambda x: [aten.neg.default(masked)],
        "quantized": lambda x: [torch.quantize_per_tensor(x, 0.1, 0, torch.qint8).dequantize()],
    }
    with pytest.raises(Untraceable, match="not plain memory"):
        recorded(functions[kind], torch.ones(3))


def test_building_a_tape_leaves_memory_and_the_generator_as_the_call_did():
    def outcome(call):
        torch.manual_seed(0)
        table, place, x = torch.zeros(2), torch.ones(1, dtype=torch.long), torch.ones(1)

        def function(x):
            table[place] += x.mul_(2) + torch.randn(1)
            place.add_(1)  # now out of range
            return [table.sum()]

        call(function, x)
        return table, place, x, torch.rand(1)

    torch.testing.assert_close(outcome(recorded), outcome(lambda f, x: f(x)), rtol=0, atol=0)


def test_draws_are_torch_s_from_the_same_seed():
    def function():
        return [torch.rand(3), torch.randint(5, (4,)), torch.randint(-2, 9, (2, 3))]

    tape = recorded(function)
    torch.manual_seed(0)
    expected = [*function(), torch.rand(1)]
    torch.manual_seed(0)
    assert all(map(torch.equal, [*replayed(tape), torch.rand(1)], expected))


def test_no_step_runs_after_a_guard_that_does_not_hold():
    count = torch.zeros(())

    def function(x):
        return [count.add_(1)] if x.sum() > 0 and x.max() < 5 else []

    tape = recorded(function, torch.ones(2))
    assert tape.replay([-torch.ones(2)]) == [False]
    assert tape.replay([torch.full((2,), 9.0)]) == [True, False]
    assert count == 1
    assert tape.replay([torch.ones(2)]) == [True, True] and count == 2


def test_a_replay_whose_guard_fails_undoes_its_writes_and_draws():
    total = torch.zeros(())

    def function(x):
        total.add_(torch.rand(()))
        return [x * 2] if x.sum() > 0 else []

    tape = recorded(function, torch.ones(2))
    tape.replay([torch.ones(2)])
    before = total.clone(), torch.get_rng_state()
    assert tape.replay([-torch.ones(2)]) == [False]
    assert all(map(torch.equal, (total, torch.get_rng_state()), before))


class Encoder(nn.LSTM):
    def forward(self, x):
        return super().forward(x[..., None])[0][:, -1]


@pytest.mark.parametrize(
    ("make", "distance"),
    [
        (partial(nn.Linear, 3, 3), functional.mse_loss),
        (partial(nn.Linear, 3, 3), functional.huber_loss),
        (partial(Encoder, 1, 3, batch_first=True), functional.l1_loss),
    ],
)
def test_kernels_with_quirks_are_traced_rightly_and_quietly(make, distance, capfd):
    def gradient(x):
        network.zero_grad()
        distance(network(x), x).backward()
        return [param.grad for param in network.parameters()]

    network, x = make(), torch.rand(4, 3)
    got = replayed(recorded(gradient, torch.rand(4, 3)), x)
    torch.testing.assert_close(got, gradient(x), rtol=0, atol=0)
    assert capfd.readouterr().err == ""


def test_an_update_runs_eagerly_if_its_recording_cannot_be_repeated(monkeypatch):
    monkeypatch.setattr(tapes, "bind_plainly", raising)
    weight = nn.Parameter(torch.zeros(()))
    update = FastUpdate(lambda batch: weight * batch["x"].sum(), torch.optim.SGD([weight], lr=1))
    with pytest.warns(UserWarning, match="runs eagerly.*cannot be repeated.*it is broken"):
        for _ in range(5):
            update(TensorDict(x=torch.ones(2), batch_size=[2]))
    assert weight == -10


@pytest.mark.parametrize(
    ("exact", "fault"), [(True, "mul"), (False, "mul"), (False, "tanh"), (False, "library")]
)
def test_machine_code_that_fails_gives_way_to_the_tape(exact, fault, monkeypatch):
    def function(x):
        return [(x * x).tanh().sum()]

    if fault == "library":
        monkeypatch.setitem(sys.modules, "torchrl_ext.trace.native.program", None)
    elif fault == "mul":
        monkeypatch.setitem(operators.ELEMENTWISE, "mul", lambda x, y: x * y * 1.001)
    else:
        monkeypatch.setitem(operators.ELEMENTWISE, "tanh", lambda x: x.call("sin"))
    tape = recorded(function, torch.rand(5))
    with pytest.warns(UserWarning, match="LLVM fails") as caught:
        for x in torch.rand(3, 5):
            tape.compile(exact)
            assert replayed(tape, x) == function(x)
    assert len(caught) == 1


def test_another_thread_s_warning_is_shown_and_is_no_fault():
    def trial():
        thread = threading.Thread(target=warnings.warn, args=["elsewhere"])
        thread.start()
        thread.join()
        return True

    with pytest.warns(UserWarning, match="elsewhere"):
        assert fault_of(trial) is None
