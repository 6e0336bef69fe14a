"""Tapes and machine code of generated programs, against eager torch.

No comparison with the eager call stands between them here. The recorder may refuse a program, but
only seldom, and a tape or machine code that fails its own trial fails the test.
"""

import random
from collections import Counter

import pytest
import torch
from hypothesis import given

from tests.fuzz import programs as generate
from tests.fuzz.programs import Program, assert_same_bits, programs, seeded
from torchrl_ext.trace.native.program import Program as Machine
from torchrl_ext.trace.record import TensorRef, Untraceable
from torchrl_ext.trace.recorder import recording
from torchrl_ext.trace.tape import Tape

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*LLVM fails")]
SHARES_OF_ODD_VALUES = 0, 0.2, 0.6, 1, 1


@pytest.fixture
def counts(monkeypatch):
    """How many replays were compared, and how many steps were offered to LLVM and compiled."""
    counts, compile_step = Counter(), Machine._compiled  # noqa: SLF001

    def counting(*args):
        part = compile_step(*args)
        counts.update(offered=1, compiled=part.function is not None)
        return part

    monkeypatch.setattr(Machine, "_compiled", counting)
    return counts


def effects(outputs, inputs, state):
    tensors = outputs | inputs | state | {"next draw": torch.rand(1)}
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


def check(program, exact=True, compare=assert_same_bits):
    """Compare the tape, and then its machine code. Return how many replays were compared.

    None means that the program is refused, and so would run eagerly.
    """
    torch.default_generator.manual_seed(0)
    state, inputs = program.state(0), program.inputs(0)
    views = list(map(TensorRef, inputs.values()))
    with recording() as record:
        outputs = program(inputs | state)
    if record.problem:
        return None
    try:
        tape, compared = Tape(record, views, outputs), 0
    except Untraceable as refusal:
        if "not plain memory" in str(refusal):  # any other would be a tape that failed its trial
            return None
        raise
    for turn, odd in enumerate(SHARES_OF_ODD_VALUES * 2, 1):
        if turn == len(SHARES_OF_ODD_VALUES):
            tape.compile(exact)
        eager_state, inputs = program.state(turn), program.inputs(turn, odd)
        for name, tensor in eager_state.items():
            state[name].data.copy_(tensor.detach())
        copies = {name: tensor.clone() for name, tensor in inputs.items()}
        torch.default_generator.manual_seed(turn)
        try:
            expected = effects(program(copies | eager_state), copies, eager_state)
        except (RuntimeError, IndexError):  # such as an index out of range
            continue
        torch.default_generator.manual_seed(turn)
        if tape.replay(list(inputs.values())) == tape.path:
            tape.commit(list(inputs.values()))
            compare(effects(tape.outputs, inputs, state), expected)
            compared += 1
    return compared


def is_close(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4, equal_nan=True)


FOUND = {
    "a constant that an unused step overwrites": Program(
        ("v0 = torch.arange(3.0)", "v1 = x + v0", "v2 = v0.zero_()"), ("v1",)
    ),
    "the least of 0.0 and -0.0": Program(
        ("v0 = x.nan_to_num().sign() * 0", "v1 = v0.min()", "v2 = v0.max()", "v3 = v0.amax(0)"),
        ("v1", "v2", "v3"),
        (17, 17),
    ),
    "a whole number that a double would round first": Program(
        ("v0 = ((x > 0).long() + (2**60 + 2**36)).float()",), ("v0",)
    ),
}


@pytest.mark.parametrize("name", FOUND)
def test_a_program_that_was_once_replayed_wrongly(name):
    assert check(FOUND[name]) == 2 * len(SHARES_OF_ODD_VALUES)


def test_a_gradient_that_autograd_knows_to_be_zero_has_no_memory_and_is_refused():
    assert check(Program(("v0 = w.sgn()", "v1 = gradient(v0, w)"), ("v1",))) is None


def test_the_deviation_of_equal_numbers_is_zero_and_has_no_gradient():
    lines = "v0 = w * 0 + 0.17", "v1 = v0.std()", "v2 = gradient(v1, v0)"
    assert check(Program(lines, ("v1", "v2"), (37,), (torch.float64,) * 6), exact=False)


def test_any_program_is_replayed_bit_for_bit(counts):
    @seeded(20)
    @given(programs((generate.KINDS, 20, 40), ([generate.BRANCHES], 0, 1), (generate.KINDS, 0, 8)))
    def replays(program):
        compared = check(program)
        counts.update(programs=1, compared=compared or 0, refused=compared is None)

    replays()
    assert counts["refused"] < counts["programs"] / 20
    assert counts["compared"] > 5 * counts["programs"]  # half of their replays
    assert counts["compiled"] > counts["offered"] / 6 > counts["programs"] / 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64, torch.bool], ids=str)
def test_every_operation_meets_the_special_values_of_each_compiled_dtype(dtype, counts):
    """In a chain of operations they would soon be NaNs, so here each one reads the inputs."""
    choose = random.Random(f"{generate.SEED} {dtype}").choice
    writes = [template.replace("{P}", "{P}.clone()", 1) for template in generate.WRITES]
    templates = generate.ELEMENTWISE + generate.REDUCTIONS + generate.MOVES + writes
    for _ in range(generate.EFFORT):
        dtypes = dtype, choose([dtype, choose(generate.DTYPES)]), *[dtype] * 4
        instructions = []
        for template in templates:
            blanks = {name: choose(values) for name, values in generate.BLANKS.items()}
            template = template.replace("{P}", "x").replace("{Q}", "y").replace("{R}", "z")
            instructions.append((template, [0] * 3, blanks, True))
        empty = Program(shape=choose([(3, 3), (2, 19)]), dtypes=dtypes, seed=choose(range(999)))
        counts["compared"] += check(generate.written(empty, instructions, {})) or 0
    assert counts["compared"] > 6 * generate.EFFORT and counts["compiled"] > 50 * generate.EFFORT


def test_machine_code_for_updates_differs_only_in_rounding(counts):
    # Nothing follows the operation but its gradient, since a comparison could magnify its rounding.
    views, rounded = ([generate.VIEWS], 0, 2), ([generate.ROUNDED], 1, 1)
    stages = ([["{P} + w"]], 1, 1), views, rounded, ([["gradient({L}, w)"]], 0, 1)

    @seeded(30)
    @given(programs(*stages, dtypes=generate.FLOATS, extremes=False))
    def replays(program):
        counts.update(programs=1, compared=check(program, False, is_close) or 0)

    replays()
    assert counts["compared"] > 5 * counts["programs"]  # half of their replays
    assert counts["compiled"] > counts["programs"] / 2
