"""`prepare` on a Lightning module."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxpasses
from benchmarks.measure import peak_of

from .jobs import graphs

L = pytest.importorskip("lightning")

CLASSES = 8000


class Words(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Embedding(CLASSES, 16), nn.Tanh(), nn.Linear(16, CLASSES))

    def loss(self, batch):
        return F.cross_entropy(self.net(batch).flatten(0, 1), batch.flatten())

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("validation", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class Manual(Words):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(loss := self.loss(batch))
        self.optimizers().step()
        self.log("loss", loss)


def fitted(kind, prepare=lambda module: module):
    torch.manual_seed(0)
    module, batches = prepare(kind()), [torch.randint(CLASSES, (2, n)) for n in (4, 300, 50)]
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    trainer = L.Trainer(accelerator="cpu", max_epochs=1, enable_model_summary=False, **quiet)
    loader = torch.utils.data.DataLoader(batches, None)
    trainer.fit(module, loader, loader)
    return module, trainer.callback_metrics, batches[1]


def prepared(module):
    return fxpasses.prepare(fxpasses.prepare(module, compiler="eager"), compiler="eager")


@pytest.mark.parametrize("kind", [Words, Manual])
def test_it_trains_and_logs_the_same_in_one_graph(kind):
    peer, expected, _ = fitted(kind)
    before = graphs()
    ours, logged, _ = fitted(kind, prepared)
    assert graphs() - before == 1
    torch.testing.assert_close(logged, expected)
    torch.testing.assert_close(ours.state_dict(), peer.state_dict(), rtol=1e-3, atol=1e-4)


def test_a_copy_stays_prepared_and_holds_no_logits():
    original = prepared(Words())
    copies = copy.deepcopy(original), pickle.loads(pickle.dumps(original))
    assert all(each.training_step.__wrapped__.__self__ is each for each in copies)
    module, batch = copies[1], torch.randint(CLASSES, (2, 500))
    module.log = lambda *_, **__: None
    module.training_step(batch, 0).backward()
    assert peak_of(lambda: module.training_step(batch, 0).backward()) < batch.numel() * CLASSES * 2
    assert all(weight.grad is None for weight in original.parameters())


def test_its_trainer_is_refused_with_what_to_write():
    with pytest.raises(fxpasses.FxPassesError, match=r"trainer\.fit\(fxpasses\.prepare"):
        fxpasses.prepare(L.Trainer(logger=False))
