"""Generated programs that Python takes part in, through ``Traced``, against eager torch.

A program may run eagerly here, but it may never be wrong.
"""

import copy
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.fuzz import programs as generate
from tests.fuzz.following import follow
from tests.fuzz.programs import Program, programs, seeded, templates

pytestmark = pytest.mark.slow

CALLS = 16
# Each is a number that depends on P, which is a flag, or on Q, which is its position.
READS = templates("""
    1 if P else 0; P.item(); int(P); float(P); complex(P).real; P.tolist(); P.numpy().item()
    np.asarray(P).item(); np.from_dlpack(Q).item(); [5, 7][Q]; len(range(Q)); len('ab'[:Q])
    len(str(P)); len(f'{P}'); math.sqrt(Q); torch.tensor([P]); torch.tensor([[Q, 1]]).sum()
    torch.as_tensor([P, P]).sum(); torch.Tensor([Q]); torch.LongTensor([Q]); Q.new_tensor([Q])
    torch.tensor(P); torch.asarray([Q]); torch.full((), Q); torch.ones(1).fill_(Q)
    torch.zeros(Q + 1).numel(); torch.arange(Q + 1).sum(); torch.linspace(Q, 2, 3).sum()
    torch.ones(3)[:Q].sum(); torch.arange(3)[Q]; torch.arange(3)[[Q, Q],].sum()
    torch.ones(3).narrow(0, 0, Q).sum(); torch.arange(3).narrow(0, Q, 1)
    len(torch.ones(2).tensor_split(Q.view(1))[0]); torch.ones(1).repeat_interleave(Q).sum()
    torch.ones(1).add(1, alpha=Q); torch.ones(1).clamp(max=Q); torch.ones(1).repeat(Q).sum()
    P.view(1).nonzero().numel(); torch.ones(1)[P.view(1)].sum(); len(torch.where(P.view(1))[0])
    len(torch.stack([Q, Q * 0]).unique()); F.one_hot(Q).numel(); Q.view(1).bincount().numel()
    torch.equal(Q, Q * 0); torch.allclose(Q, Q * 0); P.is_nonzero(); 1 in Q.view(1); max(Q, Q * 0)
    copy.deepcopy(Q); Q.untyped_storage()[0]; Q.untyped_storage().tolist()[0]
    Q.float().view(1).apply_(lambda number: number + 1); Q.view(1).to_sparse().values().sum()
    torch.complex(Q * 1.0, Q * 1.0).abs(); np.float32(Q).item(); sum(Q.view(1)); Q.data + 0
    torch.from_numpy(Q.numpy()); torch.scalar_tensor(Q); F.pad(torch.ones(1), (0, Q)).numel()
""")
CHANGES = templates("""
    m.number += 1; m.table['number'] += 1; m.numbers[0] += 1; m.array[0] += 1; m.array[1] += 1
    m.train(False)
    m.b.mul_(2); m.b = m.b.clone() * 2; m.b.data = m.b * 2; m.b.share_memory_().mul_(2)
    m.b.set_(m.b * 2); m.c.transpose_(0, -1); m.c = m.b; m.b = m.b.double(); m.w.data.mul_(2)
    m.w = nn.Parameter(m.w * 2, m.w.requires_grad); m.w.data = m.w.data * 2; m.double()
    m.load_state_dict({name: x * 2 for name, x in m.state_dict().items()}, assign=True)
    m.function = torch.abs; m.loose = m.loose + 1; m.loose.add_(1); m.loose.numpy()[...] += 1
    m.loose.resize_(99).fill_(3).resize_(()); torch.set_default_dtype(torch.float64); None
""")
# How a caller may hand the inputs over.
LAYOUTS = {
    "plain": lambda x, y, z: (x, y, z),
    "transposed": lambda x, y, z: (x.transpose(0, -1).contiguous().transpose(0, -1), y, z),
    "with gaps": lambda x, y, z: (torch.stack([x, x], -1)[..., 1], y, z),
    "expanded": lambda x, y, z: (x, y.flatten()[0].expand_as(y), z),
    "one tensor twice": lambda x, y, z: (x, x, z),
    "overlapping": lambda x, y, z: (*overlapping(x), z),
}
# A trace works on contiguous copies, so these are operations whose bits do not depend on strides.
ARITHMETIC = templates("""
    {P} + {Q}; {P} * {Q}; {P} * 1; {P} > {Q}; {P}.clone(); {P}.add_(1); {P}.mul_(2); {P}.neg_()
    {P}.zero_(); {P}.copy_({Q} * 1); {P}[0].add_({Q}[-1] * 1)
""")


def overlapping(x):
    twice, count = torch.stack([x, x]).flatten(), x.numel()
    return twice[:count].view_as(x), twice[1 : count + 1].view_as(x)


class Module(nn.Module):
    """It holds a program's state, and Python state of several kinds."""

    def __init__(self, program):
        super().__init__()
        state = program.state(0)
        self.b, self.c, self.w = nn.Buffer(state["b"]), nn.Buffer(state["c"]), state["w"]
        self.number, self.table, self.numbers, self.array = 2, {"number": 3}, [4], np.ones(2)
        self.function, self.loose = torch.neg, torch.ones(())

    def forward(self, x):
        """Read all that may change."""
        numbers = self.number + self.table["number"] - self.numbers[0] + float(self.array[1])
        tensors = self.loose + torch.as_tensor(self.array)[0] + self.b + self.c * self.w
        return self.function(x * 1.0) * numbers + tensors + self.training + torch.ones(()) / 3


def check(program, inputs, change="None", at=0):
    def call(module, tensors):
        state = {"b": module.b, "c": module.c, "w": module.w}
        return program(tensors | state | {"m": module, "np": np, "copy": copy})

    def between(module, turn):
        torch.set_default_dtype(torch.float32 if turn <= at else torch.get_default_dtype())
        if turn == at:
            exec(change, {"m": module, "torch": torch, "nn": nn})

    try:
        return follow(lambda: Module(program), call, inputs, CALLS, between)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.filterwarnings("ignore:To copy construct", "ignore:__array__")
@pytest.mark.parametrize("read", READS)
def test_no_way_to_read_a_tensor_is_frozen(read):
    """The flag is set only now and then, as at the end of an episode."""
    lines = "P = x[0] > 0", "Q = P.long()", f"v0 = x * ({read})"
    for mode in ("no_grad", "inference_mode"):
        program = Program(lines, ("v0",), mode=mode)
        outcome = check(program, lambda turn: {"x": torch.tensor([turn % 7 - 5.5, turn])})
        assert outcome.reason != "the eager call raises"
        assert outcome.reason or outcome.replayed


def test_inputs_may_have_any_strides_and_share_memory():
    counts, layouts = Counter(), st.sampled_from(list(LAYOUTS))
    kinds = [ARITHMETIC, generate.VIEWS]

    @seeded(25)
    @given(programs((kinds, 1, 8), dtypes=generate.FLOATS), layouts, layouts)
    def follows(program, early, late):
        def inputs(turn):
            tensors = LAYOUTS[early if turn < CALLS / 2 else late](*program.inputs(turn).values())
            return dict(zip(generate.INPUTS, tensors, strict=True))

        counts.update(programs=1, replayed=check(program, inputs).replayed)

    follows()
    assert counts["replayed"] > 2 * counts["programs"]


def test_a_change_in_the_middle_of_a_run_is_followed():
    counts = Counter()
    generated = programs(([["m(x)"]], 1, 1), (generate.KINDS, 0, 6), m=Module(Program(shape=())))

    @seeded(18)
    @given(generated, st.sampled_from(CHANGES), st.integers(2, CALLS - 4))
    def follows(program, change, at):
        program = replace(program, outputs=("v0", *program.outputs))
        outcome = check(program, lambda turn: program.inputs(turn, turn % 2 / 4), change, at)
        counts.update(programs=1, replayed=outcome.replayed)

    follows()
    assert counts["replayed"] > 2 * counts["programs"]
