import opacus
import pytest
import torch
from opacus.optimizers import DPOptimizer, DPPerLayerOptimizer
from opacus.schedulers import ExponentialGradClip
from opacus.utils.batch_memory_manager import wrap_data_loader
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fxpasses import FxPassesError
from fxpasses.opacus import private_backward

LOSS = nn.CrossEntropyLoss()


def train(with_ours, batch_size, most_at_once):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32, 3)).double()
    data = TensorDataset(torch.randn(24, 2, 4, 4).double(), torch.randint(3, (24,)))
    engine = opacus.PrivacyEngine(accountant="rdp")
    model, optimizer, loader = engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.1, momentum=0.9),
        data_loader=DataLoader(data, batch_size, generator=torch.Generator().manual_seed(1)),
        noise_multiplier=1.1,
        max_grad_norm=2.0,
        noise_generator=torch.Generator().manual_seed(2),
    )
    if most_at_once:
        loader = wrap_data_loader(
            data_loader=loader, max_batch_size=most_at_once, optimizer=optimizer
        )
    backward, sizes = private_backward(model, LOSS, optimizer, compiler="eager"), []
    schedule = ExponentialGradClip(optimizer, gamma=0.8)
    for _ in range(2):
        for x, y in loader:
            optimizer.zero_grad()
            backward(x, y) if with_ours else LOSS(model(x), y).backward()
            optimizer.step()
            sizes.append(len(x))
        schedule.step()
    return model.state_dict(), engine.get_epsilon(1e-5), sizes


@pytest.mark.parametrize(("batch_size", "most_at_once"), [(2, None), (12, 5)])
def test_a_seeded_run_ends_with_opacuss_weights_and_epsilon(batch_size, most_at_once, device):
    if device != "cpu":
        pytest.skip("Opacus samples on the CPU")
    ours, theirs = (train(flag, batch_size, most_at_once) for flag in (True, False))
    # Opacus divides by the norm plus 1e-6.
    torch.testing.assert_close(ours[0], theirs[0], rtol=0, atol=1e-6)
    assert ours[1:] == theirs[1:]
    assert most_at_once or 0 in ours[2]


def optimizer_for(model, kind=DPOptimizer, max_grad_norm=1.0):
    inner = torch.optim.SGD(model.parameters(), 0.1)
    return kind(inner, noise_multiplier=1.0, max_grad_norm=max_grad_norm, expected_batch_size=2)


def test_refusals():
    model, batch = nn.Linear(2, 2), (torch.ones(2, 2), torch.tensor([0, 1]))
    with pytest.raises(FxPassesError, match="not SGD"):
        private_backward(model, LOSS, torch.optim.SGD(model.parameters(), 0.1))
    with pytest.raises(FxPassesError, match="not DPPerLayerOptimizer"):
        private_backward(model, LOSS, optimizer_for(model, DPPerLayerOptimizer, [1.0, 1.0]))
    with pytest.raises(FxPassesError, match="a parameter that the model does not"):
        private_backward(model, LOSS, optimizer_for(nn.Linear(2, 2)))(*batch)
    backward = private_backward(model, LOSS, optimizer_for(model), compiler="eager")
    assert backward(*batch).shape == (2,)
    with pytest.raises(FxPassesError, match="zero_grad"):
        backward(*batch)
