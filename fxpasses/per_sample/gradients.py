"""The callables that take a batch of any size, a chunk at a time."""

import math
import numbers
from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..backend.options import check_compiler
from ..errors import FxPassesError
from ..graph.storage import storage_of
from ..passes.infra import Pass, Pipeline
from ..report.report import Report
from .batch import Batch
from .clipping import Gradients, Whole, clipped_sums, full_precision_matmuls, safe_bound, widened
from .kernels import Finish, Kernels
from .subject import LossFunction, Subject
from .tracing.factor_weight_gradients import FactorWeightGradients
from .tracing.unfold_convolution_gradients import UnfoldConvolutionGradients

# From the indices of some samples, and further inputs, to their chunk's results.
OnChunk = Callable[..., Any]
# Each chunk's losses, and a result for each parameter.
Results = tuple[list[Tensor], list[Tensor]]


class Chunked:
    """Cuts a batch into chunks, and runs a kernel on each. `report` has the passes' remarks."""

    passes: ClassVar[Sequence[Pass]]
    finish: ClassVar[Finish]

    def __init__(
        self, model: nn.Module, loss_fn: LossFunction, return_loss: bool, size: int, compiler: str
    ) -> None:
        if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
            raise FxPassesError(f"model must be a plain nn.Module, not {type(model).__name__}")
        if not callable(loss_fn):
            raise FxPassesError(f"loss_fn must be callable, not {type(loss_fn).__name__}")
        if not isinstance(size, int) or size < 1:
            raise FxPassesError(f"chunk_size must be a whole number above 0, not {size!r}")
        check_compiler(compiler)
        self._model, self._loss_fn = model, loss_fn
        self._return_loss, self._size = return_loss, size
        self.report = Report()
        self._kernels = Kernels(Pipeline(self.passes), type(self).finish, compiler, self.report)

    def __call__(self, inputs: Any, target: Any = None) -> Any:
        return self._for_parameters(None, inputs, target)

    def _for_parameters(self, among: Collection[Tensor] | None, inputs: Any, target: Any) -> Any:
        kernel = None  # It is looked up once for a call, and not at all for an empty batch.

        def on_chunk(samples: list[int], *extras: Tensor) -> Any:
            nonlocal kernel
            # Padding repeats a real sample, as zeros could give NaN.
            chunk = batch.select(samples + samples[:1] * (self._size - len(samples)))
            kernel = kernel or self._kernels.find(subject, batch, chunk, extras)
            return kernel(subject, batch.form, chunk, extras)

        with torch.inference_mode(False):
            batch, subject = Batch(inputs, target), Subject(self._model, self._loss_fn, among)
            starts = range(0, batch.size, self._size)
            chunks = [list(range(i, min(i + self._size, batch.size))) for i in starts]
            losses, gradients = self._walk(subject.trained, chunks, on_chunk)
        by_name = dict(zip(subject.names, gradients, strict=True))
        if not self._return_loss:
            return by_name
        return by_name, torch.cat(losses) if losses else subject.trained[0].new_zeros(0)

    def _walk(self, weights: list[Tensor], chunks: list[list[int]], on_chunk: OnChunk) -> Results:
        raise NotImplementedError


class PerSample(Chunked):
    """What `per_sample_grads` returns."""

    passes = (UnfoldConvolutionGradients(),)

    @staticmethod
    def finish(losses: Tensor, parts: Sequence[Whole]) -> Any:
        return losses, [part.gradients for part in parts]

    def _walk(self, weights: list[Tensor], chunks: list[list[int]], on_chunk: OnChunk) -> Results:
        results = [weight.new_empty(sum(map(len, chunks)), *weight.shape) for weight in weights]
        all_losses = []
        for samples in chunks:
            losses, gradients = on_chunk(samples)
            all_losses.append(losses[: len(samples)])
            for result, gradient in zip(results, gradients, strict=True):
                result[samples[0] : samples[-1] + 1] = gradient[: len(samples)]
        return all_losses, results


class ClippedSum(Chunked):
    """What `clipped_grad_sum` returns."""

    passes = UnfoldConvolutionGradients(), FactorWeightGradients()

    @staticmethod
    def finish(losses: Tensor, parts: Sequence[Gradients], *extras: Tensor) -> Any:
        return losses, *clipped_sums(parts, *extras)

    def _set_max_norm(self, max_norm: object) -> None:
        if isinstance(max_norm, Tensor) and max_norm.numel() == 1:
            max_norm = max_norm.item()
        if not isinstance(max_norm, numbers.Real) or math.isnan(max_norm) or float(max_norm) <= 0:
            raise FxPassesError(f"max_norm must be a number above 0, not {max_norm!r}")
        self._max_norm = float(max_norm)

    # In TF32 a norm can fall short and a sum overshoot, by far more than the bound allows for.
    @full_precision_matmuls()
    def _walk(self, weights: list[Tensor], chunks: list[list[int]], on_chunk: OnChunk) -> Results:
        bound = safe_bound(self._max_norm, [weight.dtype for weight in weights])
        # As a tensor it can change without a recompile.
        dtype = max((widened(w.new_empty(0).real).dtype for w in weights), key=lambda d: d.itemsize)
        max_norm = torch.tensor(bound, dtype=dtype, device=weights[0].device)
        all_losses: list[Tensor] = []
        totals: list[Tensor] = []
        for samples in chunks:
            losses, sums = self._finite_sums(on_chunk, samples, max_norm)
            all_losses.append(losses)
            for total, part in zip(totals, sums, strict=False):
                total.add_(part)
            totals = totals or _unshared(sums)
            del sums  # The next chunk needs the room.
        totals = totals or [torch.zeros_like(weight) for weight in weights]
        pairs = zip(totals, weights, strict=True)
        return all_losses, [total.to(weight.dtype).contiguous() for total, weight in pairs]

    def _finite_sums(
        self, on_chunk: OnChunk, samples: list[int], max_norm: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """The samples' losses, and their clipped sum. The sum is empty if no sample counts."""
        first_losses = None
        while samples:
            counted = torch.arange(self._size, device=max_norm.device) < len(samples)
            losses, norms, sums = on_chunk(samples, counted, max_norm)
            first_losses = losses[: len(samples)] if first_losses is None else first_losses
            is_finite = norms.isfinite().tolist()
            if all(is_finite):
                return first_losses, sums
            # A weight of zero does not cancel NaN, so run again without those samples.
            is_finite[0] &= all(is_finite[len(samples) :])
            samples = [sample for sample, keep in zip(samples, is_finite, strict=False) if keep]
        assert first_losses is not None
        return first_losses, []


def _unshared(tensors: list[Tensor]) -> list[Tensor]:
    """A compiler may return one tensor for two equal results."""
    firsts = {storage_of(tensor): i for i, tensor in reversed(list(enumerate(tensors)))}
    return [t if firsts[storage_of(t)] == i else t.clone() for i, t in enumerate(tensors)]
