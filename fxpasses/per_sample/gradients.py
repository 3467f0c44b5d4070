"""The callables that take a batch of any size, a chunk at a time."""

import math
import numbers
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..analysis.saved import storage_of
from ..backend import check_compiler
from ..errors import FxPassesError
from ..passes.factor_weight_gradients import FactorWeightGradients
from ..passes.unfold_convolution_gradients import UnfoldConvolutionGradients
from ..pipeline import Pipeline
from ..report import Report
from .batch import Batch
from .chunks import Kernel, build_kernel
from .clipping import Gradients, Whole, clipped_sums, safe_bound, widened
from .refusals import check_samples_are_independent
from .subject import LossFunction, Subject


class Options(NamedTuple):
    return_loss: bool
    chunk_size: int
    compiler: str


class _OverChunks:
    _pipeline: Pipeline

    def __init__(self, model: torch.nn.Module, loss_fn: LossFunction, options: Options) -> None:
        return_loss, chunk_size, compiler = options
        if not isinstance(model, torch.nn.Module) or isinstance(model, torch.jit.ScriptModule):
            raise FxPassesError(f"model must be a plain nn.Module, not {type(model).__name__}")
        if not callable(loss_fn):
            raise FxPassesError(f"loss_fn must be callable, not {type(loss_fn).__name__}")
        if not isinstance(chunk_size, int) or chunk_size < 1:
            raise FxPassesError(f"chunk_size must be a whole number above 0, not {chunk_size!r}")
        check_compiler(compiler)
        self._model, self._loss_fn, self._return_loss = model, loss_fn, return_loss
        self._chunk_size, self._compiler = chunk_size, compiler
        self._kernels: dict[Hashable, Kernel] = {}
        self.report = Report()

    def __call__(self, inputs: Any, target: Any = None) -> Any:
        with torch.inference_mode(False):
            batch, subject = Batch(inputs, target), Subject(self._model, self._loss_fn)
            starts = range(0, batch.size, self._chunk_size)
            chunks = [list(range(i, min(i + self._chunk_size, batch.size))) for i in starts]
            losses, gradients = self._run(subject, batch, chunks)
        by_name = dict(zip(subject.names, gradients, strict=True))
        if not self._return_loss:
            return by_name
        return by_name, torch.cat(losses) if losses else subject.trained[0].new_zeros(0)

    def _run(
        self, subject: Subject, batch: Batch, chunks: list[list[int]]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Each chunk's losses, and a result for each parameter."""
        raise NotImplementedError

    @staticmethod
    def _finish(losses: Tensor, parts: Sequence[Any], *extras: Tensor) -> Any:
        raise NotImplementedError

    def _on_chunk(self, subject: Subject, batch: Batch, samples: list[int], *extras: Tensor) -> Any:
        # Padding repeats a real sample, as zeros could give NaN.
        chunk = batch.select(samples + samples[:1] * (self._chunk_size - len(samples)))
        key = subject.signature, batch.signature
        if key not in self._kernels:
            check_samples_are_independent(subject, batch)
            self._kernels[key], record = build_kernel(
                subject, batch.form, (chunk, extras), self._pipeline, self._finish, self._compiler
            )
            self.report.graphs.append(record)
        return self._kernels[key](subject, chunk, extras)


class PerSample(_OverChunks):
    """What `per_sample_grads` returns. `report` has the passes' remarks."""

    _pipeline = Pipeline([UnfoldConvolutionGradients()])

    @staticmethod
    def _finish(losses: Tensor, parts: Sequence[Whole], *extras: Tensor) -> Any:
        return losses, [part.gradients for part in parts]

    def _run(
        self, subject: Subject, batch: Batch, chunks: list[list[int]]
    ) -> tuple[list[Tensor], list[Tensor]]:
        results = [weight.new_empty(batch.size, *weight.shape) for weight in subject.trained]
        all_losses = []
        for samples in chunks:
            losses, gradients = self._on_chunk(subject, batch, samples)
            all_losses.append(losses[: len(samples)])
            for result, gradient in zip(results, gradients, strict=True):
                result[samples[0] : samples[-1] + 1] = gradient[: len(samples)]
        return all_losses, results


class ClippedSum(_OverChunks):
    """What `clipped_grad_sum` returns. `report` has the passes' remarks."""

    _pipeline = Pipeline([UnfoldConvolutionGradients(), FactorWeightGradients()])

    def __init__(
        self, model: torch.nn.Module, loss_fn: LossFunction, max_norm: float, options: Options
    ) -> None:
        super().__init__(model, loss_fn, options)
        self._set_max_norm(max_norm)

    def _set_max_norm(self, max_norm: object) -> None:
        if isinstance(max_norm, Tensor) and max_norm.numel() == 1:
            max_norm = max_norm.item()
        if not isinstance(max_norm, numbers.Real) or math.isnan(max_norm) or float(max_norm) <= 0:
            raise FxPassesError(f"max_norm must be a number above 0, not {max_norm!r}")
        self._max_norm = float(max_norm)

    @staticmethod
    def _finish(losses: Tensor, parts: Sequence[Gradients], *extras: Tensor) -> Any:
        return losses, *clipped_sums(parts, *extras)

    def _run(
        self, subject: Subject, batch: Batch, chunks: list[list[int]]
    ) -> tuple[list[Tensor], list[Tensor]]:
        weights = subject.trained
        bound = safe_bound(self._max_norm, [weight.dtype for weight in weights])
        # As a tensor it can change without a recompile.
        dtype = max((widened(w.new_empty(0).real).dtype for w in weights), key=lambda d: d.itemsize)
        max_norm = torch.tensor(bound, dtype=dtype, device=weights[0].device)
        all_losses: list[Tensor] = []
        totals: list[Tensor] = []
        for samples in chunks:
            losses, sums = self._finite_sums(subject, batch, samples, max_norm)
            all_losses.append(losses)
            for total, part in zip(totals, sums, strict=False):
                total.add_(part)
            totals = totals or _unshared(sums)
            del sums  # The next chunk needs the room.
        totals = totals or [torch.zeros_like(weight) for weight in weights]
        pairs = zip(totals, weights, strict=True)
        return all_losses, [total.to(weight.dtype).contiguous() for total, weight in pairs]

    def _finite_sums(
        self, subject: Subject, batch: Batch, samples: list[int], max_norm: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """The samples' losses, and their clipped sum. The sum is empty if no sample counts."""
        first_losses = None
        while samples:
            counted = torch.arange(self._chunk_size, device=max_norm.device) < len(samples)
            losses, norms, sums = self._on_chunk(subject, batch, samples, counted, max_norm)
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
