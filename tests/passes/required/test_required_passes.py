"""The passes that run whichever others are chosen leave remarks too."""

import torch
import torch.nn.functional as F

import fxpasses

from ...helpers import check_backend, leaves, remarks


def test_make_indices_contiguous():
    report = check_backend(lambda x: F.adaptive_max_pool3d(x, 2), leaves((2, 4, 4, 4)), passes=[])
    assert len(remarks(report, "MakeIndicesContiguous")) == 1


def test_defer_copied_views_and_run_linked_inputs_eagerly():
    backend, x = fxpasses.Backend(compiler="eager"), torch.zeros(2, 3)
    with fxpasses.safe_views():
        flat = torch.compile(lambda x: (x + 1, x.t().view(-1)), backend=backend)(x)[1]
        torch.compile(lambda flat: flat.add_(1), backend=backend)(flat)
    assert x.sum() == 6
    assert remarks(backend.report, "DeferCopiedViews")
    assert remarks(backend.report, "RunLinkedInputsEagerly")
