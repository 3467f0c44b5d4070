import pytest
import torch
import torch.nn.functional as F

import fxpasses

from ..helpers import assert_same_step, leaves, remarks

NAME, LENGTH = "DropCausalMasks", 8


def triangle():
    positions = torch.arange(LENGTH)
    return (positions[None, :] <= positions[:, None]).expand(2, 1, -1, -1)


def written():
    mask = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()
    mask[0].fill_(True)
    return mask


def report_of(make_mask, budget="1GB", **options):
    def attend(query, key, value):
        return F.scaled_dot_product_attention(query, key, value, make_mask(), **options)

    backend = fxpasses.Backend([NAME], "eager", memory_budget=budget)
    assert_same_step(
        torch.compile(attend, backend=backend), attend, leaves(*[(2, 2, LENGTH, 8)] * 3)
    )
    return backend.report


def test_the_triangle_is_never_made():
    report = report_of(triangle, scale=0.5)
    assert len(remarks(report, NAME)) == 1
    assert all(t.example_shape[1:] != (1, LENGTH, LENGTH) for t in report.graphs[0].saved_after)


@pytest.mark.parametrize(
    "make_mask",
    [
        lambda: triangle().triu(-2),
        lambda: triangle().float(),
        lambda: triangle()[:, :, 3:4],
        written,
    ],
    ids=["a window", "a bias", "one row", "written to"],
)
def test_other_masks_stay(make_mask):
    assert not remarks(report_of(make_mask), NAME)


def test_a_mask_from_an_input_stays():
    given = triangle().clone()
    assert not remarks(report_of(lambda: given), NAME)


def test_attention_with_dropout_keeps_its_mask():
    (remark,) = remarks(report_of(triangle, dropout_p=0.5), NAME, applied=False)
    assert "dropout" in remark.reason


def test_nothing_changes_without_a_budget():
    assert not remarks(report_of(triangle, budget=None), NAME)
