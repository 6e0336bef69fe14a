"""A tape's machine code, against torch's own kernels."""

import math
import random

import pytest
import torch
from tensordict import TensorDict
from torch.nn import functional

from tests import gyms, off_policy, tiny
from torchrl_ext import FastUpdate, ThrottledOptimizerHook, VectorCollector
from torchrl_ext.host.operators import aten, linked_function
from torchrl_ext.trace import traced
from torchrl_ext.trace.native import formulas, mkl, operators, products, program
from torchrl_ext.trace.record import TensorRef
from torchrl_ext.trace.recorder import recording
from torchrl_ext.trace.tape import Tape

pytestmark = pytest.mark.filterwarnings("error:.*LLVM fails")
SOFTMAX_BACKWARD = aten._softmax_backward_data  # noqa: SLF001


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
        (x > 0).int() * y,
        ((x > 0).to(torch.uint8) * y),
        place(x, y) / 3,
        (place(x, y) + 2**24) * 0.1,
        place(x, y) + 2**60 > 2**60,
        place(x, y) + -1 < place(y, x),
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
    lambda x, y: [(place(x, y) + 2**60).argmax(-1), (x.max() > 0).any(), x[..., :2].sum(-1)],
    lambda x, y: [
        x.gather(2, place(x, y)),
        x.scatter(-1, place(x, y)[..., :1], y),
        x.scatter_add(2, place(x, y), y),
        x.scatter(2, place(x, y), 0.1),
        place(y, x).scatter_(2, place(x, y)[..., :1], 7),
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
    lambda x, y: [x.logsumexp(-1), x.softmax(1), SOFTMAX_BACKWARD(x, y, -1, x.dtype)],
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
        place(x, y) + 0.1,
        place(x, y).int() + (2**31 - 1),
        place(x, y) == 0.5,
    ],
    lambda x, y: [
        (x > 0) + (y > 0),
        (x > 0).sum(),
        x.scatter(2, place(x, y), 0.5, reduce="add"),
        x.half() + 1,
        ~place(x, y),
    ],
]


def inputs(shape, dtype, special):
    made = torch.randn(2, *shape, dtype=dtype)
    odd = torch.tensor([0, 0.1, 1, math.inf, -math.inf, math.nan], dtype=dtype)
    made = made.where(torch.rand(made.shape) > special, odd[torch.randint(6, made.shape)])
    return [tensor.clone() for tensor in made]


def compiled(function, given, exact):
    with recording() as record:
        outputs = function(*given)
    tape = Tape(record, list(map(TensorRef, given)), dict(enumerate(outputs)))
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


LAYOUTS = (torch.float32, (0, 1, 2)), (torch.float64, (1, 0, 2)), (torch.float32, (0, 2, 1))
"""A dtype, and the order of the dimensions in memory."""


def check(functions, exact, layouts=LAYOUTS, **tolerance):
    sizes = random.Random(0)
    for function in functions:
        for dtype, order in layouts:
            shape = [sizes.randint(1, 3), sizes.randint(2, 3), sizes.randint(2, 5)]

            def permuted(x, y, function=function, order=order):
                return function(x.permute(order), y.permute(order))

            tape = compiled(permuted, inputs(shape, dtype, 0), exact)
            for special in (0, 0.1, 0.8):
                tape.replay(given := inputs(shape, dtype, special))
                got, expected = list(tape.outputs.values()), permuted(*given)
                torch.testing.assert_close(got, expected, equal_nan=True, **tolerance)


@pytest.mark.slow
def test_the_exact_formulas_give_torch_s_bits(written):
    check(EXACT, True, LAYOUTS[1:], atol=0, rtol=0)
    assert written[True] >= {*formulas.EXACT, *formulas.EXACT_REDUCTIONS} and not written[False]


@pytest.mark.slow
def test_the_formulas_give_the_same_in_vectors(written, monkeypatch):
    monkeypatch.setattr(operators, "MIN_VECTORISED", 1)
    monkeypatch.setattr(operators, "VECTOR_WIDTH", 2)
    check(EXACT[:8], True, LAYOUTS[:2], atol=0, rtol=0)
    check(ROUNDED[2:4], False, LAYOUTS[:2])
    assert not written[False]


def test_the_others_differ_only_in_rounding(written):
    check(ROUNDED, False)
    assert written[True] >= {*formulas.ROUNDED, *formulas.ROUNDED_REDUCTIONS} and not written[False]


@pytest.mark.slow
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


@pytest.mark.parametrize(("dtype", "exact"), [(torch.float32, True), (torch.float64, False)])
def test_a_large_tanh_that_is_exact_or_in_doubles_is_left_to_torch(dtype, exact, written):
    x = torch.linspace(-3, 3, 4096, dtype=dtype)
    tape = compiled(lambda: [x.tanh()], [], exact)
    tape.replay([])
    assert torch.equal(tape.outputs[0], x.tanh()) and "tanh" in written[False]


needs_mkl = pytest.mark.skipif(not linked_function("vmsTanh"), reason="torch exports no MKL")


@needs_mkl
@pytest.mark.parametrize("sizes", [(1, 4, 64), (8, 64, 2), (3, 33, 17)], ids=str)
def test_a_policy_s_layers_have_torch_s_bits_in_machine_code(sizes, written):
    rows, *features = sizes
    layer = torch.nn.Linear(*features).requires_grad_(False)

    def function(x):
        return [layer(x), x.tanh(), x.exp(), (x * 1).log_()]

    tape = compiled(function, [torch.rand(rows, features[0])], True)
    for special in (0, 0, 0.2):
        layer.weight.normal_()
        tape.replay(given := inputs((rows, features[0]), torch.float32, special)[:1])
        got = list(tape.outputs.values())
        torch.testing.assert_close(got, function(*given), rtol=0, atol=0, equal_nan=True)
    assert written[True] >= mkl.KERNELS.keys() and not written[False]


@pytest.mark.parametrize("kernel", ["no_such_kernel", pytest.param("vmsSin", marks=needs_mkl)])
def test_a_kernel_that_is_missing_or_is_not_torch_s_is_not_used(kernel, written, monkeypatch):
    monkeypatch.setattr(mkl, "linked_function", lambda name: linked_function(kernel))
    tape = compiled(lambda x: [x.tanh()], [torch.zeros(1)], True)  # where sin and tanh agree
    tape.replay([x := torch.ones(1)])
    assert torch.equal(tape.outputs[0], x.tanh()) and "tanh" in written[False]


def test_no_machine_code_runs_after_a_guard_that_does_not_hold(written):
    count = torch.zeros(())

    def function(x):
        return [count.add_(1)] if x.max() > 0 and not x.max() > 5 else []

    tape = compiled(function, [torch.ones(2)], True)
    count.zero_()
    paths = [tape.replay([torch.full((2,), number)]) for number in (-1.0, 9.0, 1.0)]
    assert paths == [[False], [True, True], [True, False]]
    assert count == 1 and not written[False]


@pytest.mark.parametrize("shape", [(3, 48, 41), (70, 9), (2, 5, 17, 9)])
def test_a_large_transposing_copy_is_exact(shape, written):
    tape = compiled(lambda x: [x.mT.contiguous()], [torch.randn(shape)], True)
    tape.replay([x := torch.randn(shape)])
    assert torch.equal(tape.outputs[0], x.mT) and "copy" in written[True]


@pytest.mark.parametrize("shape", [(3,), (40, 5)])
def test_a_choice_is_torch_s_from_the_same_seed_and_bad_probabilities_are_its_error(shape):
    probabilities = torch.rand(shape)
    tape = compiled(lambda x: [torch.multinomial(x, 1, True)], [probabilities.clone()], True)
    for seed in range(20):
        torch.manual_seed(seed)
        expected = [torch.multinomial(probabilities, 1, True), torch.rand(1)]
        torch.manual_seed(seed)
        tape.replay([probabilities])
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


@pytest.fixture
def even_match(monkeypatch):
    """Compile large products and convolutions on any CPU."""
    monkeypatch.setattr(products, "_HAS_AVX2_AT_MOST", True)


def whole_numbers(*shape):
    """Their sums of products are exact in any order, so one wrong term shows."""
    return torch.randint(-9, 10, shape).float()


def assert_machine_code_gives(function, make_inputs, monkeypatch):
    """A product that fails its own trial would be left to torch without a word."""
    trials = []
    monkeypatch.setattr(
        program, "is_repeated", lambda *pair: trials.append(torch.equal(*pair)) or True
    )
    tape, given = compiled(function, make_inputs(), False), make_inputs()
    tape.replay(given)
    assert trials and all(trials)
    torch.testing.assert_close(list(tape.outputs.values()), function(*given), rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(6))
def test_products_of_any_size_and_strides_are_right(seed, written, monkeypatch):
    choose = random.Random(seed).choice
    rows, depth, columns = (choose([1, 2, 7, 16, 33, 41]) for _ in range(3))
    flips = [choose([True, False]) for _ in range(2)]

    def factors():
        return [whole_numbers(2, rows, depth), whole_numbers(2, depth, columns)]

    def function(*matrices):
        x, y = (
            m.mT.contiguous().mT if flip else m for m, flip in zip(matrices, flips, strict=True)
        )
        repeated = x[:1].expand_as(x)
        return [x[1] @ y[1], repeated.bmm(y), y[0, 0].addmm(x[0], y[1]), y[..., ::2].mT @ x.mT]

    assert_machine_code_gives(function, factors, monkeypatch)
    assert written[True] >= {"mm", "bmm", "addmm"} and not written[False]


@pytest.mark.parametrize(("channels", "kernel", "stride"), [(1, 4, 2), (19, (3, 2), (1, 3))])
def test_a_convolution_and_its_gradients_are_right(
    channels, kernel, stride, written, even_match, monkeypatch
):
    layer = torch.nn.Conv2d(channels, 18, kernel, stride)
    for param in layer.parameters():
        param.data = whole_numbers(*param.shape)

    def function(images):
        images = (images * 1).requires_grad_()
        result = layer(images)
        gradients = torch.autograd.grad(result, [images, *layer.parameters()], result.sign())
        return [result.detach(), *gradients]

    assert_machine_code_gives(function, lambda: [whole_numbers(3, channels, 9, 22)], monkeypatch)
    assert written[True] >= {"convolution", "convolution_backward"}


def test_a_large_sum_of_rows_is_right(written):
    tape = compiled(lambda x: [x.sum(1), x[0].sum(0, True)], [torch.randn(2, 99, 50)], False)
    tape.replay([x := whole_numbers(2, 99, 50)])
    assert torch.equal(tape.outputs[0], x.sum(1)) and torch.equal(tape.outputs[1][0], x[0].sum(0))
    assert "sum" not in written[False]


def test_products_with_other_settings_or_that_have_to_be_exact_are_left_to_torch(
    written, even_match
):
    def others(x):
        settings = [{"padding": 1}, {"dilation": 2}, {"groups": 2}]
        weights = [x[:2, : 2 // setting.get("groups", 1), :2, :2] for setting in settings]
        results = [functional.conv2d(x, w, **s) for w, s in zip(weights, settings, strict=True)]
        matrix = x[0, 0]
        return [*results, matrix.addmm(matrix, matrix, beta=2), matrix.double() @ matrix.double()]

    compiled(others, [torch.randn(2, 2, 5, 5)], False)
    compiled(lambda x: [x @ x, x[0] @ x[0]], [torch.randn(2, 5, 5)], True)
    assert not written[True] & products.PRODUCTS.keys()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("is_faulty", [False, True])
def test_an_update_with_a_convolution_is_compiled_at_once_and_a_faulty_product_is_not_used(
    is_faulty, written, even_match, monkeypatch
):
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

    if is_faulty:
        monkeypatch.setattr(products, "strided_copy", lambda code, out, source: None)
    torch.testing.assert_close(train(True), train(False))
    assert written[True] >= {"div", "convolution_backward"}


@pytest.mark.parametrize("kind", ["PPO", *off_policy.STOCK])
@pytest.mark.slow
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
@pytest.mark.slow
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
