import copy

import opacus
import pytest
import torch
from opacus.grad_sample import GradSampleModuleExpandedWeights
from opacus.optimizers import DPOptimizer, DPPerLayerOptimizer
from opacus.schedulers import ExponentialGradClip
from opacus.utils.batch_memory_manager import wrap_data_loader
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fxpasses import FxPassesError, UnsafeRewriteError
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


class Noiseless:
    """One sample whose gradient is always clipped, so each release shows how often it counted."""

    def __init__(self, model, parameters=None):
        self.optimizer = DPOptimizer(
            torch.optim.SGD(parameters or model.parameters(), 0),
            noise_multiplier=0,
            max_grad_norm=0.01,
            expected_batch_size=1,
        )
        self.batch = torch.ones(1, 2), torch.tensor([0])
        self._backward = private_backward(model, LOSS, self.optimizer, compiler="eager")

    def backward(self):
        self._backward(*self.batch)

    def times_counted(self):
        self.optimizer.step()
        released = torch.cat([p.grad.flatten() for p in self.optimizer.params])
        return pytest.approx(released.norm().item() / 0.01, abs=1e-4)


def wrapped(**options):
    return opacus.GradSampleModule(nn.Linear(2, 2), **options)


def test_a_sample_counts_once_after_the_models_zero_grad():
    run = Noiseless(model := wrapped())
    for _ in range(3):
        run.backward()
        assert run.times_counted() == 1
        model.zero_grad()


@pytest.mark.parametrize("owner", ["model", "optimizer"])
@pytest.mark.parametrize("skipped", [0, 2])
def test_skipped_steps_carry_over_and_a_discarded_batch_does_not(owner, skipped):
    run = Noiseless(model := wrapped())
    zero_grad = model.zero_grad if owner == "model" else run.optimizer.zero_grad
    for _ in range(skipped):
        run.optimizer.signal_skip_step()
        run.backward()
        run.optimizer.step()
        zero_grad()
    run.backward()
    zero_grad()
    run.backward()
    assert run.times_counted() == skipped + 1


def test_a_batch_is_not_released_twice():
    run = Noiseless(wrapped())
    run.backward()
    run.optimizer.step()
    with pytest.raises(ValueError, match="haven't been cleared"):
        run.optimizer.step()


def test_the_norm_is_over_the_optimizers_parameters_and_follows_a_new_group():
    model = nn.Linear(2, 2)
    run = Noiseless(model, [model.weight])
    run.backward()
    assert run.times_counted() == 1
    assert model.bias.grad is None
    run.optimizer.zero_grad()
    run.optimizer.original_optimizer.add_param_group({"params": [model.bias]})
    run.backward()
    assert run.times_counted() == 1


def test_the_expanded_weights_wrapper():
    run = Noiseless(GradSampleModuleExpandedWeights(nn.Linear(2, 2)))
    run.backward()
    assert run.times_counted() == 1


def test_the_bound_may_not_change_between_backward_and_step():
    run = Noiseless(wrapped())
    run.backward()
    run.optimizer.max_grad_norm = 0.001
    with pytest.raises(UnsafeRewriteError, match=r"clipped to 0\.01"):
        run.optimizer.step()
    run.optimizer.max_grad_norm = 0.01
    assert run.times_counted() == 1


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_an_ordinary_backward_may_take_turns_but_not_share_a_step():
    run = Noiseless(model := wrapped())
    x, y = run.batch
    run.backward()
    LOSS(model(x), y).backward()
    with pytest.raises(UnsafeRewriteError, match="an ordinary backward ran after"):
        run.optimizer.step()
    run.optimizer.zero_grad()
    LOSS(model(x), y).backward()
    with pytest.raises(FxPassesError, match="of an ordinary backward"):
        run.backward()
    assert run.times_counted() == 1


@pytest.mark.parametrize("unwrap", [False, True])
def test_batch_first_false_is_refused(unwrap):
    model = wrapped(batch_first=False)
    run = Noiseless(next(model.children()) if unwrap else model)
    with pytest.raises(UnsafeRewriteError, match="batch_first=False"):
        run.backward()
    assert all(p.grad_sample is None for p in model.parameters())


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_listed_twice_is_refused():
    model = nn.Linear(2, 2)
    with pytest.raises(UnsafeRewriteError, match="lists a parameter twice"):
        Noiseless(model, [model.weight, model.weight]).backward()


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("secure_mode", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_reductions_and_secure_noise_are_opacuss(reduction, secure_mode):
    plain, loss_fn = nn.Linear(2, 2), nn.CrossEntropyLoss(reduction=reduction)
    x, y, released = torch.randn(3, 2), torch.tensor([0, 1, 1]), []
    for with_ours in (True, False):
        model = opacus.GradSampleModule(copy.deepcopy(plain), loss_reduction=reduction)
        optimizer = optimizer_for(model, max_grad_norm=0.8)
        optimizer.loss_reduction, optimizer.secure_mode = reduction, secure_mode
        backward = private_backward(model, loss_fn, optimizer, compiler="eager")
        backward(x, y) if with_ours else loss_fn(model(x), y).backward()
        torch.manual_seed(1)
        optimizer.step()
        released.append([p.grad for p in model.parameters()])
    torch.testing.assert_close(*released)
