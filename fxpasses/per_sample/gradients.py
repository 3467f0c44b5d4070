"""The callables that take a batch of any size, a chunk at a time."""

import math
import numbers
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backend.options import check_compiler
from ..errors import FxPassesError
from ..graph.storage import storage_of
from ..passes.factor_weight_gradients import FactorWeightGradients
from ..passes.unfold_convolution_gradients import UnfoldConvolutionGradients
from ..pipeline import Pipeline
from ..report import Report
from .batch import Batch
from .chunks import Finish
from .clipping import Gradients, Whole, clipped_sums, safe_bound, widened
from .kernels import Kernels
from .precision import full_precision_matmuls
from .subject import LossFunction, Subject

# From the indices of some samples, and further inputs, to their chunk's results.
OnChunk = Callable[..., Any]


class Options(NamedTuple):
    return_loss: bool
    chunk_size: int
    compiler: str


# From the subject, the batch and its chunks to each chunk's losses and a result for each parameter.
Walk = Callable[[Subject, Batch, list[list[int]]], tuple[list[Tensor], list[Tensor]]]


class _Chunker:
    """Cuts a batch into chunks, and runs a kernel on each."""

    def __init__(
        self,
        model: torch.nn.Module,
        loss_fn: LossFunction,
        options: Options,
        pipeline: Pipeline,
        finish: Finish,
    ) -> None:
        self._return_loss, chunk_size, compiler = options
        if not isinstance(model, torch.nn.Module) or isinstance(model, torch.jit.ScriptModule):
            raise FxPassesError(f"model must be a plain nn.Module, not {type(model).__name__}")
        if not callable(loss_fn):
            raise FxPassesError(f"loss_fn must be callable, not {type(loss_fn).__name__}")
        if not isinstance(chunk_size, int) or chunk_size < 1:
            raise FxPassesError(f"chunk_size must be a whole number above 0, not {chunk_size!r}")
        check_compiler(compiler)
        self._model, self._loss_fn, self.size = model, loss_fn, chunk_size
        self.report = Report()
        self._kernels = Kernels(pipeline, finish, compiler, self.report)

    def run(
        self, walk: Walk, inputs: Any, target: Any, among: Collection[Tensor] | None = None
    ) -> Any:
        with torch.inference_mode(False):
            batch, subject = Batch(inputs, target), Subject(self._model, self._loss_fn, among)
            starts = range(0, batch.size, self.size)
            chunks = [list(range(i, min(i + self.size, batch.size))) for i in starts]
            losses, gradients = walk(subject, batch, chunks)
        by_name = dict(zip(subject.names, gradients, strict=True))
        if not self._return_loss:
            return by_name
        return by_name, torch.cat(losses) if losses else subject.trained[0].new_zeros(0)

    def runner(self, subject: Subject, batch: Batch) -> OnChunk:
        """The kernel is looked up once for a call, and not at all for an empty batch."""
        kernel = None

        def on_chunk(samples: list[int], *extras: Tensor) -> Any:
            nonlocal kernel
            # Padding repeats a real sample, as zeros could give NaN.
            chunk = batch.select(samples + samples[:1] * (self.size - len(samples)))
            kernel = kernel or self._kernels.find(subject, batch, (chunk, extras))
            return kernel(subject, batch.form, chunk, extras)

        return on_chunk


class PerSample:
    """What `per_sample_grads` returns. `report` has the passes' remarks."""

    def __init__(self, model: torch.nn.Module, loss_fn: LossFunction, options: Options) -> None:
        pipeline = Pipeline([UnfoldConvolutionGradients()])
        self._chunker = _Chunker(model, loss_fn, options, pipeline, _whole_gradients)
        self.report = self._chunker.report

    def __call__(self, inputs: Any, target: Any = None) -> Any:
        return self._chunker.run(self._walk, inputs, target)

    def _walk(
        self, subject: Subject, batch: Batch, chunks: list[list[int]]
    ) -> tuple[list[Tensor], list[Tensor]]:
        results = [weight.new_empty(batch.size, *weight.shape) for weight in subject.trained]
        all_losses, on_chunk = [], self._chunker.runner(subject, batch)
        for samples in chunks:
            losses, gradients = on_chunk(samples)
            all_losses.append(losses[: len(samples)])
            for result, gradient in zip(results, gradients, strict=True):
                result[samples[0] : samples[-1] + 1] = gradient[: len(samples)]
        return all_losses, results


class ClippedSum:
    """What `clipped_grad_sum` returns. `report` has the passes' remarks."""

    def __init__(
        self, model: torch.nn.Module, loss_fn: LossFunction, max_norm: float, options: Options
    ) -> None:
        pipeline = Pipeline([UnfoldConvolutionGradients(), FactorWeightGradients()])
        self._chunker = _Chunker(model, loss_fn, options, pipeline, _norms_and_sums)
        self.report = self._chunker.report
        self._set_max_norm(max_norm)

    def __call__(self, inputs: Any, target: Any = None) -> Any:
        return self._for_parameters(None, inputs, target)

    def _for_parameters(self, among: Collection[Tensor] | None, inputs: Any, target: Any) -> Any:
        return self._chunker.run(self._walk, inputs, target, among)

    def _set_max_norm(self, max_norm: object) -> None:
        if isinstance(max_norm, Tensor) and max_norm.numel() == 1:
            max_norm = max_norm.item()
        if not isinstance(max_norm, numbers.Real) or math.isnan(max_norm) or float(max_norm) <= 0:
            raise FxPassesError(f"max_norm must be a number above 0, not {max_norm!r}")
        self._max_norm = float(max_norm)

    # In TF32 a norm can fall short and a sum overshoot, by far more than the bound allows for.
    @full_precision_matmuls()
    def _walk(
        self, subject: Subject, batch: Batch, chunks: list[list[int]]
    ) -> tuple[list[Tensor], list[Tensor]]:
        weights = subject.trained
        bound = safe_bound(self._max_norm, [weight.dtype for weight in weights])
        # As a tensor it can change without a recompile.
        dtype = max((widened(w.new_empty(0).real).dtype for w in weights), key=lambda d: d.itemsize)
        max_norm = torch.tensor(bound, dtype=dtype, device=weights[0].device)
        all_losses: list[Tensor] = []
        totals: list[Tensor] = []
        on_chunk = self._chunker.runner(subject, batch)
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
            counted = torch.arange(self._chunker.size, device=max_norm.device) < len(samples)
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


def _whole_gradients(losses: Tensor, parts: Sequence[Whole]) -> Any:
    return losses, [part.gradients for part in parts]


def _norms_and_sums(losses: Tensor, parts: Sequence[Gradients], *extras: Tensor) -> Any:
    return losses, *clipped_sums(parts, *extras)


def _unshared(tensors: list[Tensor]) -> list[Tensor]:
    """A compiler may return one tensor for two equal results."""
    firsts = {storage_of(tensor): i for i, tensor in reversed(list(enumerate(tensors)))}
    return [t if firsts[storage_of(t)] == i else t.clone() for i, t in enumerate(tensors)]
