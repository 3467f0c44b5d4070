"""Finding, by running it, whether a model lets one sample affect another."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from ..errors import UnsafeRewriteError
from ..graph.storage import storage_of
from ..runtime.rollback import WriteWatcher
from .batch import Batch, Tensors
from .subject import Subject

ADVICE = (
    "Put it in eval mode, or replace it with one that treats each sample alone, as GroupNorm does"
)


def check_samples_are_independent(subject: Subject, batch: Batch) -> None:
    """Raise if the model writes to its own state, or if its output mixes samples."""
    first = batch.select([0])
    twice = [torch.cat([tensor, tensor]) for tensor in first]
    unlike = [_beside_another(tensor) for tensor in batch.select([0, batch.size - 1])]
    # A model that is written for a batch of one cannot mix samples. Any other fault shows below.
    with contextlib.suppress(RuntimeError, ValueError, AssertionError):
        _refuse_mixing(_run(subject, batch, twice), _run(subject, batch, unlike))
    check_model_is_unchanged(subject, batch)


def check_model_is_unchanged(subject: Subject, batch: Batch) -> None:
    with _Watch(subject).watching():
        subject.loss(batch.form, batch.select([0]))


def _beside_another(pair: Tensor) -> Tensor:
    if not torch.equal(pair[0], pair[1]):
        return pair
    other = pair[:1].flip(-1)
    return torch.cat([pair[:1], other * 0.75 + 0.125 if pair.is_floating_point() else other])


def _run(subject: Subject, batch: Batch, pair: Tensors) -> list[tuple[str, list[Tensor]]]:
    """What each module returned, in the order that they finished."""
    watch = _Watch(subject)
    with watch.watching():
        subject.output(batch.form, pair)
    return watch.results


def _refuse_mixing(*runs: list[tuple[str, list[Tensor]]]) -> None:
    """Only the second sample differs between the runs, so half of each result must not."""

    def is_mixed(ours: Tensor, theirs: Tensor) -> bool:
        if ours.shape != theirs.shape or not ours.numel():
            return False
        # Kernels may round a row differently by what is beside it, as when experts are routed to.
        scale = ours.nan_to_num(0, 0, 0).abs().max().item()
        tolerance = 8 * torch.finfo(ours.dtype).eps * scale
        same = torch.isclose(ours, theirs, rtol=0, atol=tolerance, equal_nan=True)
        halves = (same.select(dim, 0) for dim, length in enumerate(same.shape) if length == 2)
        return not any(half.all() for half in halves)

    verdicts = [
        (name, any(map(is_mixed, ours, theirs)))
        for (name, ours), (other, theirs) in zip(*runs, strict=False)
        if name == other
    ]
    if verdicts and verdicts[-1][1]:
        culprit = next(name for name, mixed in verdicts if mixed)
        raise UnsafeRewriteError(
            f"{culprit} mixes the samples of a batch, so no gradient is one sample's. {ADVICE}."
        )


class _Watch:
    """Follows which module is running, and stops it before it changes the model."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._running = ["loss_fn"]
        self.results: list[tuple[str, list[Tensor]]] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        subject = self._subject
        # `using` takes the hooks off again. Each run gets the same random numbers.
        with subject.using(subject.tensors), torch.random.fork_rng(), torch.enable_grad():
            buffers = []
            for path, module in subject.model.named_modules():
                name = f"{f'module {path!r}' if path else 'the model'} ({type(module).__name__})"
                self._follow(module, name)
                buffers += [(name, module, *b) for b in module.named_buffers(recurse=False)]
            with WriteWatcher(self._refuse_write):
                yield
            for name, module, buffer_name, buffer in buffers:
                if getattr(module, buffer_name) is not buffer:
                    raise _mutation(name, f"replaces its buffer {buffer_name!r}")

    def _follow(self, module: nn.Module, name: str) -> None:
        def finish(module: nn.Module, inputs: Any, output: Any) -> None:
            self._running.pop()
            leaves = (t for t in _torch.pytree.tree_leaves(output) if isinstance(t, Tensor))
            batched = [t.clone() for t in leaves if t.is_floating_point() and 2 in t.shape]
            self.results.append((name, batched))

        if not isinstance(module, torch.jit.ScriptModule):  # It takes no hooks.
            module.register_forward_pre_hook(lambda *_: self._running.append(name), prepend=True)
            module.register_forward_hook(finish)

    def _refuse_write(self, tensor: Tensor) -> None:
        model = self._subject.model
        state = (*model.named_buffers(), *model.named_parameters())
        names = (repr(name) for name, held in state if storage_of(held) == storage_of(tensor))
        raise _mutation(self._running[-1], f"writes to {next(names, 'a tensor that it keeps')}")


def _mutation(who: str, what: str) -> UnsafeRewriteError:
    return UnsafeRewriteError(
        f"{who} {what} in forward, so a sample would change the model without being clipped. "
        f"{ADVICE}."
    )
