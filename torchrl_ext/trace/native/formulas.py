"""What an operator does to one element, or to one lane along some dimensions.

The tables are by operator name, and each formula takes the operator's own arguments, with a
``Value`` in place of each tensor. The exact ones give torch's result bit for bit, so they serve
policies and transforms too. The rounded ones may differ in the last digit, and serve only updates.
"""

import math
from collections.abc import Callable, Sequence

from numpy.polynomial import Polynomial
from torch import Tensor

from torchrl_ext.trace.native.loops import DOUBLE, FLAG, FLOAT, Code, Index, Number, Value, only_if

Formulas = dict[str, Callable[..., Number]]

# From this argument on, float32's tanh is 1. Below it, this many terms of the continued fraction
# err by a tenth of a last digit.
TANH_SATURATION, TANH_TERMS = 9.2, 13


def _provided(condition: object, result: Value) -> Value:
    """``result`` if ``condition`` holds. Otherwise the operation is left to torch."""
    only_if(condition)
    return result


def _abs(x: Value) -> Value:
    return (x <= 0).where(0 - x, x)  # 0 - x is 0.0 for both zeros


def _clamp(x: Value, low: Number | None = None, high: Number | None = None) -> Value:
    """A NaN stays, since it compares as false."""
    if low is not None:
        x = (x < low).where(low, x)
    if high is not None:
        x = (x > high).where(high, x)
    return x


def _huber(gap: Value, beta: float) -> Value:
    only_if(beta > 0)
    size = _abs(gap)
    return (size < beta).where(gap * gap * 0.5 / beta, size - 0.5 * beta)


def _sigmoid(x: Value) -> Value:
    return 1 / (1 + (x * -1).call("exp"))


def _lambert_fraction() -> tuple[Polynomial, Polynomial]:
    """P and Q with ``tanh(x) = x P(x²) / Q(x²)``, from ``x / (1 + x² / (3 + x² / (5 + ...)))``."""
    square = Polynomial([0, 1])
    above, below = Polynomial([1]), Polynomial([2 * TANH_TERMS + 1])
    for odd in range(2 * TANH_TERMS - 1, 0, -2):
        above, below = below, odd * below + square * above
    return above, below


def _horner(polynomial: Polynomial, x: Value) -> Value:
    *lower, highest = polynomial.coef.astype(float).tolist()
    total = x.code.constant(highest, x.width)
    for coefficient in reversed(lower):
        total = total.multiply_add(x, coefficient)
    return total


def _tanh(x: Value) -> Value:
    """For float32, a fraction that works on vectors. In doubles, it is as accurate as torch's."""
    if x.kind != FLOAT:
        return x.call("tanh")
    x = _clamp(x.to(DOUBLE), -TANH_SATURATION, TANH_SATURATION)
    square, (above, below) = x * x, _lambert_fraction()
    return x * _horner(above, square) / _horner(below, square)


EXACT: Formulas = {
    "add": lambda x, y, alpha=1: _provided(alpha == 1, x + y),
    "sub": lambda x, y, alpha=1: _provided(alpha == 1, x - y),
    "rsub": lambda x, y, alpha=1: _provided(alpha == 1, y - x),
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / y,
    "neg": lambda x: x * -1,
    "reciprocal": lambda x: 1 / x,
    "abs": _abs,
    "pow": lambda x, power: _provided(power in (1, 2), x * x if power == 2 else x),
    "eq": lambda x, y: x.equals(y),
    "ne": lambda x, y: x.differs(y),
    "lt": lambda x, y: x < y,
    "le": lambda x, y: x <= y,
    "gt": lambda x, y: x > y,
    "ge": lambda x, y: x >= y,
    "bitwise_not": lambda x: ~x,
    "bitwise_and": lambda x, y: x & y,
    "bitwise_or": lambda x, y: x | y,
    "logical_and": lambda x, y: x.to(FLAG) & y.to(FLAG),
    "logical_or": lambda x, y: x.to(FLAG) | y.to(FLAG),
    "where": lambda flag, x, y: flag.where(x, y),
    "masked_fill": lambda x, flag, y: flag.where(y, x),
    "relu": lambda x: _clamp(x, 0),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "threshold_backward": lambda gradient, x, limit: (x <= limit).where(0, gradient),
    "copy": lambda old, new, non_blocking=False: new,
}
ROUNDED: Formulas = {
    "exp": lambda x: x.call("exp"),
    "log": lambda x: x.call("log"),
    "log1p": lambda x: x.call("log1p"),
    "tanh": _tanh,
    "tanh_backward": lambda gradient, y: gradient * (1 - y * y),
    "softplus": lambda x, beta=1, limit=20: (x * beta > limit).where(
        x, (x * beta).call("exp").call("log1p") / beta
    ),
    "softplus_backward": lambda gradient, x, beta, limit: (x * beta > limit).where(
        gradient, gradient * _sigmoid(x * beta)
    ),
    # These only without a reduction of their own, which is how TorchRL's losses call them.
    "mse_loss": lambda x, y, reduce=1: _provided(not reduce, (x - y) * (x - y)),
    "mse_loss_backward": lambda gradient, x, y, reduce: _provided(
        not reduce, 2 * (x - y) * gradient
    ),
    "smooth_l1_loss": lambda x, y, reduce=1, beta=1.0: _provided(not reduce, _huber(x - y, beta)),
    "smooth_l1_loss_backward": lambda gradient, x, y, reduce, beta: _provided(
        not reduce and beta > 0, _clamp((x - y) / beta, -1, 1) * gradient
    ),
}
CALLS_THE_C_LIBRARY = frozenset(
    {"exp", "log", "log1p", "softplus", "softplus_backward", "logsumexp", "_softmax"}
)
"""These go one element at a time, so they beat torch only on small tensors."""
WITH_ONE_TENSOR = frozenset({"clamp", "clamp_min", "pow"})
"""These are right only if their other arguments are Python's numbers. A tensor might hold a NaN."""
ON_MIXED_NUMBERS = frozenset({"mul", "div"})
"""These may be given whole numbers together with floats."""
ON_WHOLE_NUMBERS = frozenset({"where", "add", "eq", "ne", "lt", "le", "gt", "ge"})
"""These may be given int64 without any floats. All others get only floats and flags."""


class Lane:
    """The elements that a reduction combines into one.

    Args:
        code: The function that is being written.
        like: A tensor of the shape that is reduced.
        dims: The dimensions along which the lane runs.
        index: Its position in the other dimensions.

    Attributes:
        count: How many elements it has.
    """

    def __init__(self, code: Code, like: Tensor, dims: Sequence[int], index: Index) -> None:
        self.code, self._dims, self._index = code, dims, index
        self._shape = [like.shape[dim] for dim in dims]
        self.count = math.prod(self._shape)

    def loop(self, body: Callable[[Index], object]) -> None:
        """Run ``body`` on the index of each element."""
        self.code.loop(self._shape, lambda inner: body(self._placed(inner)))

    def fold(
        self, first: Sequence[Number], step: Callable[..., Sequence[Value]]
    ) -> Sequence[Value]:
        """``Code.fold`` over the indices of its elements."""
        return self.code.fold(self._shape, first, lambda at, *now: step(self._placed(at), *now))

    def _placed(self, inner: Index) -> Index:
        index = list(self._index)
        for dim, at in zip(self._dims, inner, strict=True):
            index[dim] = at
        return index

    def total(self, x: Tensor, term: Callable[[Value], Value] = lambda value: value) -> Value:
        """The sum of ``term`` over the elements of ``x``."""
        return self.fold([0.0], lambda at, total: [total + term(self.code.load(x, at))])[0]

    def best(self, read: Callable[[Index], Value], sign: int) -> Sequence[Value]:
        """The first of the largest, or with sign -1 the least, and its place. A NaN beats all."""

        def step(at: Index, best: Value, place: Value, count: Value) -> list[Value]:
            value = read(at)
            is_first_nan = value.differs(value) & best.equals(best)
            wins = (value > best if sign > 0 else value < best) | is_first_nan
            return [wins.where(value, best), wins.where(count, place), count + 1]

        return self.fold([read(self._index), 0, 0], step)[:2]

    def extreme(self, x: Tensor, sign: int) -> Sequence[Value]:
        """``best`` of the elements of ``x``."""
        return self.best(lambda at: self.code.load(x, at), sign)

    def exact_extreme(self, x: Tensor, sign: int) -> Sequence[Value]:
        """Between 0.0 and -0.0 torch chooses by the width of its vectors, so that is left to it."""
        top, place = self.extreme(x, sign)

        def check(at: Index) -> None:
            other = self.code.load(x, at)
            self.code.require(other.differs(top) | other.bits().equals(top.bits()))

        self.loop(check)
        return top, place

    def variance(self, x: Tensor, correction: float | None = None) -> Value:
        """``sum((x - mean) ** 2) / (count - correction)``. As in torch, None stands for 1."""
        degrees_of_freedom = self.count - (1 if correction is None else correction)
        only_if(degrees_of_freedom > 0)
        # From the first element, so that equal ones give 0 exactly, where std has no gradient.
        first = self.code.load(x, self._index)
        mean = first + self.total(x, lambda value: value - first) / self.count
        return self.total(x, lambda value: (value - mean) * (value - mean)) / degrees_of_freedom

    def log_sum_exp(self, x: Tensor) -> Value:
        """``top + log(sum(exp(x - top)))``, with the largest as ``top`` if it is finite."""
        top = self.extreme(x, 1)[0]
        top = _abs(top).equals(math.inf).where(0, top)
        return top + self.total(x, lambda value: (value - top).call("exp")).call("log")


Reductions = dict[str, Callable[..., Sequence[Value]]]
"""Each takes a lane, the tensor and the other arguments, and gives a value for each result."""
EXACT_REDUCTIONS: Reductions = {
    "all": lambda lane, x: [lane.total(x, lambda value: value.equals(0)).equals(0)],
    "any": lambda lane, x: [lane.total(x, lambda value: value.differs(0)) > 0],
    "max": lambda lane, x: lane.exact_extreme(x, 1),
    "amax": lambda lane, x: lane.exact_extreme(x, 1)[:1],
    "min": lambda lane, x: lane.exact_extreme(x, -1),
    "argmax": lambda lane, x: lane.extreme(x, 1)[1:],
}
REDUCTIONS_OF_ANY_DTYPE = frozenset({"all", "any", "argmax"})
"""The others get only floats."""
ROUNDED_REDUCTIONS: Reductions = {
    "sum": lambda lane, x: [lane.total(x)],
    "mean": lambda lane, x: [lane.total(x) / lane.count],
    "var": lambda lane, x, correction=None: [lane.variance(x, correction)],
    "std": lambda lane, x, correction=None: [lane.variance(x, correction).call("sqrt")],
    "logsumexp": lambda lane, x: [lane.log_sum_exp(x)],
    "linalg_vector_norm": lambda lane, x, ord=2: [
        _provided(ord == 2, lane.total(x, lambda value: value * value).call("sqrt"))
    ],
}
