"""However Python gets at a tensor's numbers, a traced call gives what the eager call does."""

import collections
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.nn import functional

from torchrl_ext import FastUpdate
from torchrl_ext.trace.traced import Traced


def run(function):
    """Call it 24 times on ones, except for twos at calls that no comparison falls on."""
    traced, got, expected = Traced(function, "it", "function", "calls"), [], []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for call in range(24):
            x = torch.full((3,), 2.0 if call in (12, 13) else 1.0)
            expected.append(function(x.clone()))
            got.append(traced(lambda given: {"y": function(given["x"])}, {"x": x})["y"].clone())
    torch.testing.assert_close(got, expected)
    return traced.reason


def with_other_memory(x):
    other = torch.zeros(3)
    other.data = x
    return other + 1


ESCAPES = {
    "torch.tensor": lambda x: torch.tensor([x.sum()]),
    "nested": lambda x: torch.tensor([[1.0, x[0]], (x[1], 2.0)]),
    "keyword": lambda x: torch.as_tensor(data=[x[0]]),
    "deque": lambda x: torch.tensor(collections.deque([x[0]])),
    "new_tensor": lambda x: x.new_tensor([x[0]]),
    "new": lambda x: x.new([x[0]]),
    "constructor": lambda x: torch.Tensor([x[0]]),
    "index list": lambda x: torch.arange(9.0).view(3, 3)[0, [x[0].long(), 0]],
    "split points": lambda x: torch.arange(4.0).tensor_split(x[:1].long())[0].sum(),
    "tolist": lambda x: torch.tensor(x.tolist()),
    "numpy": lambda x: torch.tensor(x.numpy(force=True).sum()),
    "array": lambda x: torch.tensor(np.array([x[0]])),
    "text": lambda x: torch.tensor(str(x).count("2")),
    "apply_": lambda x: x.clone().apply_(lambda number: number + 1),
    "dlpack": lambda x: torch.tensor(np.from_dlpack(x).sum()),
    "data": with_other_memory,
}


@pytest.mark.parametrize("way", ESCAPES)
def test_a_call_that_a_tensor_escapes_from_runs_eagerly(way):
    assert "takes a tensor past torch's operators" in run(ESCAPES[way])


TRACED = {
    "shapes": lambda x: x * len(x) * x.size(0) * x.dim() * x.numel() * x.shape[0],
    "no change": lambda x: x.float().contiguous().cpu().to(x).type_as(x) + 1,
    "like another": lambda x: torch.ones(3).view_as(x).expand_as(x) * x.new_tensor([2.0]) + x,
    "in-place views": lambda x: (x + 1).unsqueeze_(0).t_(),
    "data": lambda x: x.clone().data.mul_(2),
    "vmap": lambda x: torch.vmap(lambda row: row.exp() + row)(x),
    "nothing converted": lambda x: torch.cat([x, (x[:0] > 0).float()]),
    "stack": lambda x: torch.stack([x[0], x.sum()]),
    "slice": lambda x: torch.arange(4.0)[: x[0].long()].sum(),
    "float": lambda x: torch.tensor([float(x[0])]),
    "dropout that is off": lambda x: functional.dropout(x, training=False) + 1,
}


@pytest.mark.parametrize("way", TRACED)
def test_a_look_at_the_form_or_a_guarded_number_is_traced(way):
    assert run(TRACED[way]) is None


def test_a_draw_from_another_generator_is_refused():
    generator, traced = torch.Generator(), Traced(nn.Identity(), "it", "module", "calls")
    with pytest.warns(match="a generator of its own"):
        for _ in range(2):
            traced(lambda inputs: {"y": torch.rand(1, generator=generator)}, {})


def test_a_call_that_is_too_large_is_refused(monkeypatch):
    monkeypatch.setattr("torchrl_ext.trace.record.MAX_BYTES", 20)
    assert run(lambda x: x + 1) is None
    assert "too large" in run(lambda x: x + 1 + 1)


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
@pytest.mark.parametrize(
    ("mode", "reason"),
    [(partial(torch.autocast, "cpu"), "autocast"), (torch.autograd.detect_anomaly, "anomaly")],
)
def test_a_mode_that_a_tape_would_skip_is_refused(mode, reason):
    with mode():
        assert reason in run(lambda x: x + 1)


def normalised(x):
    means, variances = torch.zeros(1), torch.ones(1)
    functional.instance_norm(x.view(1, 1, 3), means, variances)
    return means


@pytest.mark.parametrize("function", [lambda x: x + 1 if x[0] > 1 else x - 1, normalised])
def test_inference_mode_hides_no_branch_and_no_change(function):
    with torch.inference_mode():
        assert run(function) is None


def test_a_number_that_a_custom_operator_returns_is_not_frozen():
    @torch.library.custom_op("tests::largest", mutates_args=())
    def largest(x: torch.Tensor) -> float:
        return x.max().item()

    assert "takes a number out" in run(lambda x: torch.full((1,), torch.ops.tests.largest(x)))


@pytest.mark.filterwarnings("ignore:.*runs eagerly")
def test_a_gradient_that_has_no_memory_is_not_read():
    weight = torch.ones(3, requires_grad=True)
    update = FastUpdate(lambda batch: (weight.sgn() + weight).sum(), torch.optim.SGD([weight], 0.1))
    for _ in range(4):
        update(TensorDict(x=torch.ones(1)))
    torch.testing.assert_close(weight.detach(), torch.full((3,), 0.6))


def test_the_reason_names_the_user_s_code():
    class Bonus(nn.Module):
        def forward(self, x):
            return torch.tensor([x.sum()])

    assert "torch.tensor in Bonus.forward. That" in run(Bonus())


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return torch.tensor([gradient[0]])


@pytest.mark.skipif(not hasattr(torch.overrides, "redispatch_function"), reason="an older torch")
def test_a_backward_pass_within_the_call_is_watched():
    def gradient(x):
        start = torch.zeros(1, requires_grad=True)
        return torch.autograd.grad((Scaled.apply(start) * x[0]).sum(), start)[0]

    assert "torch.tensor in backward" in run(gradient)


@pytest.mark.skipif(not hasattr(torch.overrides, "redispatch_function"), reason="an older torch")
def test_a_causal_mask_that_attention_does_not_need_has_not_escaped():
    layer, mask = nn.MultiheadAttention(1, 1), nn.Transformer.generate_square_subsequent_mask(3)

    def attend(x):
        x = x[:, None]
        return layer(x, x, x, need_weights=False, attn_mask=mask, is_causal=True)[0].detach()

    assert run(attend) is None


def test_the_backward_pass_of_an_update_is_watched():
    weight = torch.zeros(1, requires_grad=True)
    update = FastUpdate(
        lambda batch: (Scaled.apply(weight) * batch["x"]).sum(), torch.optim.SGD([weight], 1.0)
    )
    with pytest.warns(UserWarning, match="torch.tensor in backward"):
        for call in range(24):
            update(TensorDict(x=torch.tensor([float(call == 12)])))
    assert weight.item() == -1
