"""A tape is compared with the eager call, in case the call reads something that is not watched."""

import gc
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from torchrl_ext.trace import traced as tracing
from torchrl_ext.trace.tape import Tape
from torchrl_ext.trace.traced import Traced

pytestmark = pytest.mark.filterwarnings("error:.*runs eagerly")


class Harness:
    """Traces ``function(module, x)``, and shows the tracer only the module."""

    def __init__(self, function):
        self.module, self.function = nn.BatchNorm1d(1), function
        self.traced, self.eager_calls = Traced(self.module, "it", "module", "calls"), []

    def __call__(self, times, **inputs):
        for _ in range(times):
            self.traced(self._call, {"x": torch.ones(4), **inputs})

    def _call(self, inputs):
        self.eager_calls.append(self.traced.calls)
        return {"y": self.function(self.module, *inputs.values())}


@pytest.fixture
def other_thread():
    """Runs a function in a thread that stays alive, and waits for it."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield lambda function: pool.submit(function).result()


HIDDEN = {
    "module.running_mean": lambda module, x: module.running_mean.data.add_(1),
    "'set', 'x'": lambda module, x: x.add_(1),
    "the random state of cpu": lambda module, x: torch.rand(1),
    "the random state outside torch": lambda module, x: random.random(),
}


@pytest.mark.parametrize("changed", HIDDEN)
def test_an_effect_that_the_results_do_not_show_is_found(changed, monkeypatch):
    # Earlier tests leave idle threads, to which a draw outside torch would be put down.
    monkeypatch.setattr("threading.active_count", lambda: 1)
    is_on = False

    def function(module, x):
        result = x * 2
        if is_on:
            HIDDEN[changed](module, x)
        return result

    harness = Harness(function)
    harness(20)
    is_on = True
    with pytest.raises(RuntimeError, match=f"traced wrongly.*{changed}"):
        harness(30)
    harness.eager_calls.clear()
    harness(3)
    assert len(harness.eager_calls) == 3


def test_another_precision_of_products_makes_a_new_tape(request):
    harness = Harness(lambda module, x: x * 2)
    harness(40)
    products = torch.backends.mkldnn.matmul
    request.addfinalizer(partial(setattr, products, "fp32_precision", products.fp32_precision))
    products.fp32_precision = "bf16"
    harness(2)
    assert harness.eager_calls[-2:] == [41, 42]


@pytest.mark.parametrize("is_on", [False, True])
def test_the_garbage_collector_is_left_as_it_was_found(is_on, request):
    request.addfinalizer(gc.enable)
    (gc.enable if is_on else gc.disable)()
    Harness(lambda module, x: x * 2)(4)
    assert gc.isenabled() == is_on


def test_memory_that_both_change_is_compared():
    step = 1
    harness = Harness(lambda module, x: (module.running_mean.add_(step), x * 2)[1])
    harness(20)
    assert harness.module.running_mean.item() == 20
    step = 2
    with pytest.raises(RuntimeError, match="running_mean"):
        harness(30)


def test_a_result_of_another_shape_is_a_difference():
    size = 4
    harness = Harness(lambda module, x: x[:size] * 2)
    harness(20)
    size = 1  # which would broadcast to the same numbers
    with pytest.raises(RuntimeError, match="disagreed with the eager call on y"):
        harness(30)


def test_an_input_that_carries_a_gradient_is_refused():
    with pytest.warns(match="its input carries a gradient"):
        Harness(lambda module, x: x * 2)(2, x=torch.ones(4, requires_grad=True))


def test_a_gradient_to_a_tensor_that_is_neither_trained_nor_watched_is_refused():
    weight, other = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))

    def call(inputs):
        weight.grad = None
        (weight * other).backward()
        return {"gradient": weight.grad}

    traced = Traced(nn.Identity(), "it", "module", "calls", [weight])
    with pytest.warns(match="a tensor that the optimizer does not hold"):
        for _ in range(5):
            traced(call, {})
    assert other.grad == 5


def test_a_difference_before_any_replay_was_used_only_warns():
    numbers = iter(range(9))
    harness = Harness(lambda module, x: x * next(numbers))
    with pytest.warns(UserWarning, match="runs eagerly, because its trace disagreed"):
        harness(9)
    assert harness.eager_calls == list(range(1, 10))


@pytest.mark.parametrize(("period", "pays"), [(25, False), (60, True)])
def test_state_that_changes_too_often_to_repay_a_recording_ends_tracing(period, pays):
    harness = Harness(lambda module, x: x * module.eps)
    with nullcontext() if pays else pytest.warns(match="module.eps .* keeps changing"):
        for _ in range(24):
            harness.module.eps *= 2
            harness(period)
    assert harness.traced.active == pays


LAYOUTS = {
    "one tensor twice": lambda base: (base, base),
    "overlapping": lambda base: (base.view(-1)[:4].view(2, 2), base.view(-1)[2:].view(2, 2)),
    "transposed": lambda base: (base.T, base.T.clone()),
}


@pytest.mark.parametrize("start", [0, 12])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_write_to_an_entangled_input_does_what_it_does_eagerly(layout, start):
    def function(module, inputs):
        module.running_mean += torch.rand(1)
        return {"z": inputs["x"].contiguous().mul_(2) + inputs["y"] + module.running_mean}

    def run(is_traced):
        torch.manual_seed(0)
        module, seen = nn.BatchNorm1d(1), []
        traced, call = Traced(module, "it", "module", "calls"), partial(function, module)
        for step in range(16):
            x, y = LAYOUTS[layout](base := torch.rand(2, 3))
            if step < start:
                x, y = x.clone(memory_format=torch.contiguous_format), y.clone()
            inputs = {"x": x, "y": y}
            seen.append([(traced(call, inputs) if is_traced else call(inputs))["z"].clone(), base])
        return seen

    with nullcontext() if start else pytest.warns(match="changes an input in place"):
        torch.testing.assert_close(run(True), run(False))


def test_a_write_that_the_call_takes_back_still_shows_in_an_input_that_shares_its_memory():
    def call(inputs):
        inputs["x"].neg_()
        seen = inputs["y"] * 1
        inputs["x"].neg_()
        return {"seen": seen}

    traced = Traced(nn.Identity(), "it", "module", "calls")
    with pytest.warns(match="changes an input in place"):
        for value in torch.rand(4, 3):
            assert torch.equal(traced(call, {"x": value, "y": value})["seen"], -value)


def test_comparisons_fall_into_step_with_no_period(monkeypatch):
    monkeypatch.setattr(tracing, "COMPILE_AT", 0)
    harness = Harness(lambda module, x: x * 2)
    harness(6000)
    late = np.array(harness.eager_calls[12:])
    assert np.diff(late).max() <= 256
    assert all(len(set(late % period)) > 1 for period in range(2, 1000))


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_the_first_calls_with_a_flag_set_are_compared(kind):
    harness = Harness(lambda module, x, done: torch.as_tensor(x) * 2)
    for _ in range(8):
        harness(199, x=kind([1.0]), done=kind([False, False]))
        harness(1, x=kind([1.0]), done=kind([False, True]))
    compared = [call for call in harness.eager_calls if call % 200 == 0]
    assert compared[:3] == [200, 400, 600] and len(compared) < 8


MEDDLING = {
    "torch": lambda module: torch.rand(1),
    "NumPy": lambda module: np.random.rand(),
    "a weight": lambda module: module.weight.data.add_(1),
}


@pytest.mark.parametrize("noise", [torch.rand_like, torch.ones_like])
@pytest.mark.parametrize("meddling", MEDDLING)
def test_another_thread_fails_no_comparison_and_hides_no_fault(meddling, noise, other_thread):
    factor = 1

    def function(module, x):
        if len(harness.eager_calls) != 2:  # all but the first recording
            other_thread(lambda: MEDDLING[meddling](module))
        return noise(x) * module.weight.detach() * factor

    harness = Harness(function)
    harness(40)
    assert len(harness.eager_calls) < 12
    factor = 2
    with pytest.raises(RuntimeError, match="traced wrongly"):
        harness(60)


def test_another_thread_s_draw_during_a_recording_costs_one_more(other_thread):
    def function(module, x):
        if len(harness.eager_calls) == 2:
            other_thread(np.random.rand)
        return x * 2

    harness = Harness(function)
    harness(40)
    assert len(harness.eager_calls) < 12


def test_a_faulty_replay_is_found_although_another_thread_is_there(other_thread, monkeypatch):
    def spoilt(tape, *args, replay=Tape.replay):
        path = replay(tape, *args)
        tape.outputs["y"].add_(1)
        return path

    harness = Harness(lambda module, x: x * 2)
    harness(20)
    monkeypatch.setattr(Tape, "replay", spoilt)
    with pytest.raises(RuntimeError, match="traced wrongly"):
        harness(30)


@pytest.mark.parametrize(
    ("size", "replay_seconds", "is_traced"), [(10**5, 1, True), (10**5, 9, False), (1, 9, True)]
)
def test_a_trace_with_much_to_watch_has_to_beat_the_eager_call(
    size, replay_seconds, is_traced, monkeypatch
):
    clock = [0]

    def pass_time(seconds, result):
        clock[0] += seconds
        return result

    replay = Tape.replay
    monkeypatch.setattr(tracing, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(Tape, "replay", lambda *args: pass_time(replay_seconds, replay(*args)))
    harness = Harness(lambda module, x: pass_time(3, x * 2))
    harness.module.table = np.zeros(size)
    with nullcontext() if is_traced else pytest.warns(match=r"module.table \(in BatchNorm1d\)"):
        harness(40)
    assert harness.traced.active == is_traced
