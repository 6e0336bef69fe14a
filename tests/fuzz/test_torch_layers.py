"""Every layer of ``torch.nn`` and every loss of ``torch.nn.functional``, traced and eager."""

import inspect
import re
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.fuzz.following import follow
from tests.fuzz.programs import SEED

pytestmark = pytest.mark.slow

pytestmark = pytest.mark.filterwarnings("ignore:.*(enable_nested_tensor|padding='same')")
SIZE = 4


def once(layer, x, y):
    return layer(x)


def twice(layer, x, y):
    return layer(x, y)


def classes(y):
    return y.argmax(-1)


def unpooled(layer, x, y):
    pool = getattr(functional, f"max_pool{x.ndim - 2}d")
    return layer(*pool(x, 2, return_indices=True))


# By a pattern of its name: a layer's arguments, how it is called, and the rank of x and y. The
# first that matches counts. A layer with "Nd" in its name takes N + 2 dimensions.
LAYERS = {
    "AdaptiveLogSoftmaxWithLoss": ((SIZE, SIZE, [2], 2), lambda f, x, y: f(x, classes(y)), 2),
    "Bilinear": ((SIZE, SIZE, 2), twice, 2),
    "CosineSimilarity|PairwiseDistance": ((), twice, 2),
    "(Lazy)?(Batch|Instance)Norm.d|SyncBatchNorm": ({"track_running_stats": True}, once, 3),
    "LazyConv.*": ((2, 2), once, 3),
    "Conv.*": ((SIZE, 2, 2), once, 3),
    "Embedding(Bag)?": ((SIZE, 2), lambda f, x, y: f(classes(y)), 3),
    "Fold": (((3, 3), 2), once, 3),
    "Fractional.*": ((2, 2), once, 3),
    "GroupNorm": ((2, SIZE), once, 3),
    "Linear|GRU|LSTM|RNN": ((SIZE, 2), once, 3),
    "(GRU|LSTM|RNN)Cell": ((SIZE, 2), once, 2),
    "LPPool.d|Threshold": ((2, 2), once, 3),
    "ConstantPad.d": ((1, 0.5), once, 3),
    "LayerNorm|RMSNorm": ((SIZE,), once, 3),
    "MaxUnpool.d": ((2,), unpooled, 3),
    "MultiheadAttention": ((SIZE, 2), lambda f, x, y: f(x, y, y), 3),
    "Pixel.*|Unfold|ChannelShuffle|Upsampling.*|Upsample|CrossMapLRN2d": ((2,), once, 4),
    ".*Pool.d|.*Pad.d|LazyLinear|LocalResponseNorm": ((2,), once, 3),
    "(Log)?Soft(max|min)": ((-1,), once, 3),
    "Transformer": ((SIZE, 2, 1, 1, 8), twice, 3),
    "TransformerEncoderLayer": ((SIZE, 2, 8), once, 3),
    "TransformerDecoderLayer": ((SIZE, 2, 8), twice, 3),
    "Unflatten": ((-1, (2, 2)), once, 3),
    ".*": ((), once, 3),
}
# Containers and base classes. Transformer has both stacks, and a loss module calls its function.
NOT_LAYERS = (
    "Container|DataParallel|Module.*|Parameter.*|Sequential|RNN.*Base|Transformer(En|De)coder"
    "|(?!Adaptive).*Loss(2d)?"
)
NAMES = [
    name
    for name, kind in vars(nn).items()
    if inspect.isclass(kind) and issubclass(kind, nn.Module) and not re.fullmatch(NOT_LAYERS, name)
]
# What a loss takes in place of (x, y).
LOSSES = {
    "binary_cross_entropy": lambda x, y: (x.sigmoid(), y.sigmoid()),
    "cosine_embedding_loss": lambda x, y: (x, y, y[:, 0].sign()),
    "cross_entropy": lambda x, y: (x, classes(y)),
    "ctc_loss": lambda x, y: (x[:, None].log_softmax(-1), 1 + (y[:1] > 0)[:, :2], [SIZE], [2]),
    "gaussian_nll_loss": lambda x, y: (x, y, x.exp()),
    "hinge_embedding_loss": lambda x, y: (x, y.sign()),
    "kl_div": lambda x, y: (x.log_softmax(-1), y.softmax(-1)),
    "linear_cross_entropy": lambda x, y: (x, x * 2, classes(y)),
    "margin_ranking_loss": lambda x, y: (x, y, y.sign()),
    "multi_margin_loss": lambda x, y: (x, classes(y)),
    "multilabel_margin_loss": lambda x, y: (x, y.argsort(-1) - 1),
    "nll_loss": lambda x, y: (x, classes(y)),
    "triplet_margin_loss": lambda x, y: (x, y, -y),
    "triplet_margin_with_distance_loss": lambda x, y: (x, y, -y),
}
# Those that run eagerly, and why. All others have to be replayed.
EAGER = {
    "AdaptiveLogSoftmaxWithLoss": "depends on the data",
    "CrossMapLRN2d": "resize_as_",
    "ctc_loss": "depends on the data",
}


class Scaled(nn.Module):
    """It has a parameter in front of the layer, so that the layer's backward pass runs."""

    def __init__(self, layer, use):
        super().__init__()
        self.layer, self.use, self.scale = layer, use, nn.Parameter(torch.rand(SIZE) + 0.5)

    def forward(self, x, y):
        result = self.use(self.layer, x * self.scale, y)
        return result[0] if isinstance(result, tuple) else result


def outputs_and_gradients(module, inputs):
    with torch.set_grad_enabled(module.training):
        output = module(**inputs)
    if not module.training:
        return {"output": output}
    params = list(module.parameters())
    gradients = torch.autograd.grad(output.sin().sum(), params, materialize_grads=True)
    return {"output": output.detach(), **dict(enumerate(gradients))}


def check(name, make, rank):
    def inputs(turn):
        generator = torch.Generator().manual_seed(SEED * 100 + turn)
        return {key: torch.randn([SIZE] * rank, generator=generator) for key in "xy"}

    outcome = follow(make, outputs_and_gradients, inputs)
    if name in EAGER and outcome.reason:
        assert re.search(EAGER[name], outcome.reason)
    else:
        assert outcome.reason is None and outcome.replayed >= 2


@pytest.mark.parametrize("name", NAMES)
def test_a_layer_in_training_and_in_evaluation(name):
    arguments, use, rank = next(x for pattern, x in LAYERS.items() if re.fullmatch(pattern, name))
    if match := re.search(r"(\d)d$", name):
        rank = int(match[1]) + 2
    build = partial(getattr(nn, name), *arguments)
    if isinstance(arguments, dict):
        build = partial(getattr(nn, name), *[SIZE] * ("Lazy" not in name), **arguments)
    for training in (True, False):
        check(name, lambda mode=training: Scaled(build(), use).train(mode), rank)


@pytest.mark.parametrize("name", [x for x in dir(functional) if re.search("loss|entropy|_div", x)])
def test_a_loss_with_each_reduction(name):
    def use(function, x, y):
        arguments = LOSSES.get(name, lambda *pair: pair)(x, y)
        reductions = "none", "sum", "batchmean" if name == "kl_div" else "mean"
        return torch.cat([function(*arguments, reduction=how).flatten() for how in reductions])

    check(name, lambda: Scaled(getattr(functional, name), use), 2)
