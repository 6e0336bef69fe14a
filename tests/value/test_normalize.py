import torch

from tests.oracles import close, standardized
from torchrl_ext.value.normalize import standardize


def test_padding_counts_for_nothing():
    x, valid = torch.tensor([1.0, 2, 3, torch.nan]), torch.tensor([True, True, True, False])
    close(standardize(x, eps=1e-6, valid=valid), [-1, 0, 1, 0])


def test_each_group_and_agent_has_its_own_statistics():
    x = torch.randn(12, 3, 1)
    groups = torch.tensor([7, -2] * 6)
    result = standardize(x, eps=1e-6, keep_dims=[-2], groups=groups[:, None, None].expand_as(x))
    for group in (7, -2):
        close(result[groups == group], standardized(x[groups == group], 0))


def test_one_entry_stays_as_it_is():
    close(standardize(torch.tensor([3.0]), eps=1e-6), [3])


def test_equal_entries_give_zeros():
    for keep_dims in ([], [1]):
        close(standardize(torch.full((4, 2), 3.0), eps=1e-6, keep_dims=keep_dims), [0] * 8)


def test_half_precision_does_not_overflow():
    x = torch.tensor([-1000, 0, 1000], dtype=torch.float16)
    close(standardize(x, eps=1e-6, valid=x == x), [-1, 0, 1])
