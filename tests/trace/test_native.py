"""A tape's machine code, against torch's own kernels."""

import math
import random

import pytest
import torch
from tensordict import TensorDict
from torch.nn import functional

from tests import gyms, off_policy, tiny
from torchrl_ext import FastUpdate, ThrottledOptimizerHook, VectorCollector
from torchrl_ext.trace import relayout, traced
from torchrl_ext.trace.native import formulas, operators
from torchrl_ext.trace.recorder import Recorder, View, aten
from torchrl_ext.trace.tape import Tape

pytestmark = pytest.mark.filterwarnings("error:.*LLVM fails")
SOFTMAX_SLOPE = aten._softmax_backward_data  # noqa: SLF001


def place(x, y):
    return (x > y).long()


# Each takes two float tensors of one shape, with three dimensions.
EXACT = [
    lambda x, y: [x + y, x - 0.1, 0.1 - x, x * y, x * 0.1, x / y, x / 3, -x, x.reciprocal()],
    lambda x, y: [x.abs(), x**2, x**1, x + y[0], x[:, :1] * y[..., :1], x * y[0, 0, 0]],
    lambda x, y: [x == y, x != y, x < y, x <= 0.1, x > 0.1, x >= y, x == 0.1, (x > 0) * y],
    lambda x, y: [
        ~(x > 0),
        (x > 0) & (y > 0),
        (x > 0) | (y > 0),
        x.logical_and(y),
        x.logical_or(y),
    ],
    lambda x, y: [
        x.where(y > 0, y),
        x.masked_fill(y > 0, -math.inf),
        place(x, y).where(x > 0, place(y, x)),
    ],
    lambda x, y: [
        x.relu(),
        x.clamp(-0.1, 0.1),
        x.clamp(max=0.1),
        x.clamp_min(0.1),
        aten.threshold_backward(y, x, 0),
    ],
    lambda x, y: [
        x.double(),
        x.float(),
        x.bool(),
        (x > 0).float(),
        place(x, y) + 2**60 + 1,
        place(x, y).float(),
    ],
    lambda x, y: [(x * 1).add_(y).mul_(2), torch.zeros_like(x).add_(y), (x * 1).mT.clone()],
    lambda x, y: [
        x.all(),
        (x > 0).any(1),
        (x > -1).all(-1, True),
        x.max(),
        x.min(),
        x.amax((0, 2)),
    ],
    lambda x, y: [*x.max(1), *x.min(-1, True), x.argmax(), x.argmax(0)],
    lambda x, y: [
        x.gather(2, place(x, y)),
        x.scatter(-1, place(x, y)[..., :1], y),
        x.scatter_add(2, place(x, y), y),
    ],
    lambda x, y: [
        torch.cat([x, y[:1]]),
        torch.cat([x, y], -1),
        torch.stack([x, y], -1),
        torch.stack([x, y]),
    ],
]
ROUNDED = [
    lambda x, y: [x.exp(), x.log(), x.log1p(), x.tanh(), aten.tanh_backward(x, y)],
    lambda x, y: [
        functional.softplus(x * 20),
        functional.softplus(x, 2, 1),
        aten.softplus_backward(y, x, 2, 1),
    ],
    lambda x, y: [aten.mse_loss(x, y, 0), aten.mse_loss_backward(y, x, y, 0)],
    lambda x, y: [aten.smooth_l1_loss(x, y, 0, 0.5), aten.smooth_l1_loss_backward(y, x, y, 0, 0.5)],
    lambda x, y: [
        x.sum(),
        x.sum((0, -1)),
        x.mean(1, True),
        x.var(),
        x.std(2, correction=0),
        x.norm(),
    ],
    lambda x, y: [x.logsumexp(-1), x.softmax(1), SOFTMAX_SLOPE(x, y, -1, x.dtype)],
]
# Overloads and arguments with another meaning, which a formula must not be taken for.
LEFT_TO_TORCH = [
    lambda x, y: [
        x.add(y, alpha=0.3),
        x.div(y, rounding_mode="floor"),
        x**3,
        2**x,
        x**y,
        x.clamp(y),
    ],
    lambda x, y: [
        x.max(y),
        x.sum(dtype=torch.float64),
        x.norm(1),
        aten.mse_loss(x, y),
        x.clamp(math.nan),
    ],
    lambda x, y: [
        x.float() * y.double()[0, 0, 0],
        place(x, y) / 3,
        place(x, y) * 0.1,
        place(x, y) == 0.5,
    ],
    lambda x, y: [
        (x > 0) + (y > 0),
        (x > 0).sum(),
        x.scatter(2, place(x, y), 0.5),
        x.half() + 1,
        ~place(x, y),
    ],
]


def inputs(shape, dtype, special):
    made = torch.randn(2, *shape, dtype=dtype)
    odd = torch.tensor([0, 0.1, 1, math.inf, -math.inf, math.nan], dtype=dtype)
    made = made.where(torch.rand(made.shape) > special, odd[torch.randint(6, made.shape)])
    return [each.clone() for each in made]


def compiled(function, given, exact):
    with Recorder() as recorder:
        outputs = function(*given)
    tape = Tape(recorder, list(map(View, given)), dict(enumerate(outputs)))
    tape.compile(exact)
    tape.replay(given)  # the first only compares the code with torch
    return tape


@pytest.fixture
def written(monkeypatch):
    """The names of the operations that were compiled, and of those that were not."""
    names, write = {True: set(), False: set()}, operators.write

    def noting(code, step, exact):
        name, done = step.op.overloadpacket.__name__, False
        try:
            write(code, step, exact)
            done = True
        finally:
            names[done].add(name.removesuffix("_"))

    monkeypatch.setattr(operators, "write", noting)
    return names


def check(functions, exact, **tolerance):
    sizes = random.Random(0)
    for function in functions:
        for dtype, order in (
            (torch.float32, (0, 1, 2)),
            (torch.float64, (1, 0, 2)),
            (torch.float32, (0, 2, 1)),
        ):
            shape = [sizes.randint(1, 3), sizes.randint(2, 3), sizes.randint(2, 5)]

            def permuted(x, y, function=function, order=order):
                return function(x.permute(order), y.permute(order))

            tape = compiled(permuted, inputs(shape, dtype, 0), exact)
            for special in (0, 0.1, 0.8):
                tape.replay(given := inputs(shape, dtype, special))
                got, expected = list(tape.outputs.values()), permuted(*given)
                torch.testing.assert_close(got, expected, equal_nan=True, **tolerance)


def test_the_exact_formulas_give_torch_s_bits(written):
    check(EXACT, True, atol=0, rtol=0)
    assert written[True] >= {*formulas.EXACT, *formulas.EXACT_REDUCTIONS} and not written[False]


def test_the_others_differ_only_in_rounding(written):
    check(ROUNDED, False)
    assert written[True] >= {*formulas.ROUNDED, *formulas.ROUNDED_REDUCTIONS} and not written[False]


def test_what_would_round_otherwise_or_means_something_else_is_left_to_torch():
    check(ROUNDED + LEFT_TO_TORCH, True, atol=0, rtol=0)
    check(LEFT_TO_TORCH, False, atol=0, rtol=0)


@pytest.mark.parametrize("function", [torch.tanh, lambda x: x.clone().tanh_()])
def test_a_large_tanh_is_right_to_the_last_digit(function, written):
    odd = torch.tensor([0, 1e-40, 1e-20, 9.1, 10, 1e30, math.inf, math.nan])
    x = torch.cat([odd, torch.linspace(0, 10, 4000), torch.logspace(-8, 0, 1000)])
    x = torch.stack([x, -x])
    tape = compiled(lambda x: [function(x)], [torch.randn_like(x)], False)
    tape.replay([x])
    got, expected = tape.outputs[0], x.double().tanh()
    assert "tanh" in written[True]
    torch.testing.assert_close(got.double(), expected, rtol=2**-23, atol=0, equal_nan=True)
    assert got[:, 4:7].abs().eq(1).all() and got.nan_to_num().abs().max() == 1


@pytest.mark.parametrize(
    ("x", "exact"),
    [
        (torch.linspace(-3, 3, 1024), True),
        (torch.linspace(-3, 3, 1023), False),
        (torch.linspace(-3, 3, 1024).double(), False),
        (torch.linspace(-3, 3, 2048).view(-1, 16)[:, :8], False),
    ],
)
def test_a_tanh_that_is_exact_or_does_not_fill_vectors_is_left_to_torch(x, exact, written):
    tape = compiled(lambda: [x.tanh()], [], exact)
    tape.replay([])
    assert torch.equal(tape.outputs[0], x.tanh()) and "tanh" in written[False]


@pytest.mark.parametrize(("shape", "is_tiled"), [((3, 48, 40), True), ((3, 48, 41), False)])
def test_a_large_transposing_copy_is_exact(shape, is_tiled, written):
    tape = compiled(lambda x: [x.mT.contiguous()], [torch.randn(shape)], True)
    tape.replay([x := torch.randn(shape)])
    assert torch.equal(tape.outputs[0], x.mT) and "copy" in written[is_tiled]


@pytest.mark.parametrize("shape", [(3,), (40, 5)])
def test_a_choice_is_torch_s_from_the_same_seed_and_bad_chances_are_its_error(shape):
    chances = torch.rand(shape)
    tape = compiled(lambda x: [torch.multinomial(x, 1, True)], [chances.clone()], True)
    for seed in range(20):
        torch.manual_seed(seed)
        expected = [torch.multinomial(chances, 1, True), torch.rand(1)]
        torch.manual_seed(seed)
        tape.replay([chances])
        assert all(map(torch.equal, [tape.outputs[0], torch.rand(1)], expected))
    for bad in (math.nan, math.inf, -1, 0):
        with pytest.raises(RuntimeError, match=r"probabilit"):
            tape.replay([torch.full(shape, float(bad))])


@pytest.mark.parametrize("index", [-1, 3])
def test_an_index_out_of_range_is_torch_s_error(index):
    table, places = torch.rand(3), torch.zeros(2, dtype=torch.long)
    for function in (lambda x, at: [x.gather(0, at)], lambda x, at: [x.scatter_add(0, at, x)]):
        tape = compiled(function, [table.clone(), places.clone()], True)
        with pytest.raises(RuntimeError, match="out of bounds"):
            tape.replay([table, places + index])


def test_another_library_s_operator_is_not_taken_for_torch_s_of_that_name():
    @torch.library.custom_op("elsewhere::relu", mutates_args=())
    def leaky(x: torch.Tensor) -> torch.Tensor:
        return functional.leaky_relu(x, 0.5)

    tape = compiled(lambda x: [leaky(x)], [torch.ones(1)], True)
    tape.replay([-torch.ones(1)])
    assert tape.outputs[0] == -0.5


def test_memory_that_has_moved_is_not_read_at_its_old_address():
    weight = torch.ones(3)
    tape = compiled(lambda x: [x * weight], [torch.ones(3)], True)
    weight.share_memory_().fill_(2)
    tape.replay([torch.ones(3)])
    assert tape.outputs[0].tolist() == [2, 2, 2]


def test_an_output_that_has_moved_is_not_written_at_its_old_address():
    tape = compiled(lambda x: [x * 2], [torch.ones(3)], True)
    tape.outputs[0].share_memory_()
    tape.replay([torch.zeros(3)])
    assert tape.outputs[0].tolist() == [0, 0, 0]


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_a_narrow_product_is_transposed_unless_it_has_to_be_exact(batch, exact):
    def factors():
        return [torch.randn(*batch, 128, 40), torch.randn(*batch, 128, 3)]

    tape, (x, y) = compiled(lambda x, y: [x.mT @ y], factors(), exact), factors()
    with torch.profiler.profile(record_shapes=True) as profile:
        tape.replay([x, y])
    [product] = [event for event in profile.events() if event.name.endswith("mm")][:1]
    assert product.input_shapes[0][-2] == (40 if exact else 3)
    torch.testing.assert_close(tape.outputs[0], x.mT @ y, rtol=0, atol=0 if exact else 1e-4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("is_faulty", [False, True])
def test_a_first_convolution_gets_the_eager_gradients_from_another_format(is_faulty, monkeypatch):
    def train(fast):
        torch.manual_seed(0)
        layer = torch.nn.Conv2d(4, 3, 8, 8)
        optimizer = torch.optim.SGD(layer.parameters(), 0.01)

        def loss(batch):
            return layer(batch["pixels"] / 255).view(4, -1).square().mean()

        update = FastUpdate(loss, optimizer)
        for _ in range(10):
            batch = TensorDict(pixels=torch.randint(256, (4, 4, 64, 64), dtype=torch.uint8))
            if fast:
                update(batch)
            else:
                loss(batch).backward()
                optimizer.step()
                optimizer.zero_grad()
        return list(layer.parameters())

    def convert(step, stock=relayout._channels_last):  # noqa: SLF001
        converted.append(step)
        return stock(step)[is_faulty:]  # a faulty one leaves out the copy

    converted = []
    monkeypatch.setattr(relayout, "_channels_last", convert)
    torch.testing.assert_close(train(True), train(False))
    assert converted


@pytest.mark.parametrize("kind", ["PPO", *off_policy.STOCK])
def test_a_compiled_update_trains_as_the_eager_one(kind, compare, written, monkeypatch):
    monkeypatch.setattr(traced, "COMPILE_AT", 1)

    def make():
        if kind == "PPO":
            return tiny.ppo_trainer()
        return off_policy.add(off_policy.make_trainer(kind), ThrottledOptimizerHook(train_freq=1))

    said, replays = compare(make)
    assert said == [] and replays > 10 and "mean" in written[True]


@pytest.mark.filterwarnings("error:.*runs eagerly")
@pytest.mark.parametrize("actions", gyms.ACTIONS)
def test_a_compiled_policy_gives_the_same_rollouts_bit_for_bit(actions, written, monkeypatch):
    def rollout():
        torch.manual_seed(0)
        collector = VectorCollector(
            gyms.vector(actions=actions), gyms.policy(actions=actions), frames_per_batch=90
        )
        collector.set_seed(0)
        return collector.next()

    expected = rollout()
    assert not written[True]
    monkeypatch.setattr(traced, "COMPILE_AT", 1)
    assert (rollout() == expected).all() and written[True]
