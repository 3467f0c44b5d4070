"""What training loops do, with eager's gradients and with the savings kept."""

import copy
import functools
import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo import compiled_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from fxpasses import Backend

from ..helpers import (
    assert_same_step,
    aten,
    check_backend,
    frozen,
    held_bytes,
    leaves,
    remarks,
    step,
    stock_backend,
)


def convnet():
    """A frozen body between two trained layers. It gives every pass on images some work."""
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1),
        nn.ReLU(),
        frozen(nn.Conv2d(16, 16, 3, padding=1)),
        nn.ReLU(),
        nn.MaxPool2d(2),
        frozen(nn.Conv2d(16, 16, 3, padding=1)),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(16, 4),
    )


def mlp():
    return nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.LayerNorm(128), nn.Linear(128, 32))


def images(batch=4, height=16, width=16):
    return (torch.randn(batch, 3, height, width),)


def compiled(model, compiler="eager", passes=None, **options):
    return torch.compile(model, backend=Backend(passes, compiler), **options)


def stock_compiled(model, compiler="eager", **options):
    return torch.compile(model, backend=stock_backend(compiler), **options)


def share_held(ours, model, args, **options):
    parameters = list(model.parameters()) if isinstance(model, nn.Module) else ()
    stock = stock_compiled(model, **options)
    return held_bytes(ours, args, parameters) / held_bytes(stock, args, parameters)


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.slow
def test_dynamic_shapes_compile_no_more_often_than_stock(dynamic):
    model = convnet()
    counts = []
    for backend in (stock_backend("eager"), Backend(compiler="eager")):
        torch.compiler.reset()
        counter = CompileCounterWithBackend(backend)
        function = torch.compile(model, backend=counter, dynamic=dynamic)
        for size in [(4, 16, 18), (5, 17, 19), (2, 33, 7), (32, 8, 8), (3, 5, 31), (7, 4, 6)]:
            assert_same_step(function, model, images(*size))
        counts.append(counter.frame_count)
    assert counts[1] == counts[0]
    args = images(5, 17, 19)
    assert held_bytes(function, args) < 0.1 * held_bytes(model, args)


@pytest.mark.inductor
def test_one_dynamic_graph_takes_sizes_that_are_no_multiple_of_a_word():
    model = nn.Sequential(nn.Linear(7, 67), nn.ReLU(), frozen(nn.Linear(67, 3)))
    function = compiled(model, "inductor", dynamic=True)
    assert_same_step(function, model, (torch.randn(100, 7),))
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in (2, 31, 32, 33, 64, 257):
            assert_same_step(function, model, (torch.randn(rows, 7),))
        assert held_bytes(function, (torch.randn(257, 7),)) < 257 * 67 / 4


@pytest.mark.parametrize(
    ("make", "shape", "most"), [(convnet, (4, 3, 16, 16), 0.27), (mlp, (64, 32), 0.67)]
)
def test_bfloat16_autocast(make, shape, most, device):
    model, args = make(), (torch.randn(shape),)
    with torch.autocast(device, torch.bfloat16, cache_enabled=False):
        ours = compiled(model)
        assert_same_step(ours, stock_compiled(model), args, tolerance=2e-2)
        assert share_held(ours, model, args) < most


def test_channels_last(compiler):
    model = convnet().to(memory_format=torch.channels_last)
    args = (images()[0].contiguous(memory_format=torch.channels_last),)
    ours = compiled(model, compiler)
    assert_same_step(ours, model, args)
    assert share_held(ours, model, args) < 0.1


class LanguageModel(nn.Module):
    """Its head is its embedding."""

    def __init__(self):
        super().__init__()
        self.embedding, self.body = nn.Embedding(2048, 32), mlp()

    def forward(self, tokens):
        logits = F.linear(self.body(self.embedding(tokens)), self.embedding.weight)
        return F.cross_entropy(logits, tokens.roll(1))


def tokens():
    return (torch.randint(2048, (4096,)),)


WORKLOADS = pytest.mark.parametrize(("make", "batch"), [(convnet, images), (LanguageModel, tokens)])


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def test_tied_weights():
    report = check_backend(LanguageModel(), tokens())
    assert remarks(report, "ChunkCrossEntropy")
    assert report.saved_bytes_after < 0.15 * report.saved_bytes_before


@WORKLOADS
def test_gradient_accumulation_with_several_forwards_alive(make, batch):
    model, batches = make(), [batch() for _ in range(3)]
    reference, ours = copy.deepcopy(model), compiled(model)
    for function in (ours, reference):
        for loss in [function(*args).sum() / 3 for args in batches]:
            loss.backward()
    torch.testing.assert_close(gradients(model), gradients(reference), rtol=1e-4, atol=1e-4)
    assert share_held(ours, model, batches[0]) < 0.15


@WORKLOADS
# A backward that torch 2.11 finds in its cache may overwrite what is saved, under stock too.
@torch._functorch.config.patch(enable_autograd_cache=False)
def test_retain_graph(make, batch, compiler):
    model, args = make(), batch()
    reference = copy.deepcopy(model)
    for function in (compiled(model, compiler), reference):
        loss = function(*args).sum()
        loss.backward(retain_graph=True)
        (loss * 3).backward()
    torch.testing.assert_close(gradients(model), gradients(reference), rtol=1e-4, atol=1e-4)


@pytest.mark.inductor
@torch._functorch.config.patch(enable_autograd_cache=False)
def test_retain_graph_gets_no_cached_backward_that_overwrites_what_is_saved():
    def loss(x):
        return ((x @ weight).sin() * 2).sum()

    weight, x = torch.randn(8, 8), torch.randn(8, 8, requires_grad=True)
    expected = torch.autograd.grad(loss(x), x)
    for retains in (False, True):
        torch.compiler.reset()
        result = compiled(loss, "inductor")(x)
        for _ in range(1 + retains):
            found = torch.autograd.grad(result, x, retain_graph=retains)
            torch.testing.assert_close(found, expected)


@pytest.mark.skipif(torch.__version__ < "2.12", reason="Dynamo misses it, under stock too")
def test_unfreezing_a_layer_and_freezing_it_again():
    model, args = convnet(), images()
    ours, held = compiled(model), []
    for is_trained in (False, True, False):
        model[5].requires_grad_(is_trained)
        assert_same_step(ours, model, args)
        held.append(held_bytes(ours, args))
    assert held[0] == held[2] == held[1] - 4 * 16 * 8 * 8 * 4


class Checkpointed(nn.Module):
    def __init__(self, policy=None, reentrant=False):
        super().__init__()
        self.inside, self.after = mlp(), mlp()
        self.options = {"use_reentrant": reentrant}
        if policy:
            self.options["context_fn"] = functools.partial(
                create_selective_checkpoint_contexts, policy
            )

    def forward(self, x):
        return self.after(checkpoint(self.inside, x, **self.options))


def saved_modules(report):
    return {t.module for graph in report.graphs for t in graph.saved_after if t.nbytes > 4096}


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_stands_and_the_rest_still_shrinks(reentrant):
    model, args = Checkpointed(reentrant=reentrant), leaves((64, 32))
    plain = nn.Sequential(model.inside, model.after)
    report = check_backend(model, args, reference=plain)
    assert saved_modules(report) <= {"inside.3", "after.0"}
    assert report.saved_bytes_after < 0.7 * report.saved_bytes_before


def test_selective_checkpointing_wins_both_ways():
    def policy(context, op, *args, **kwargs):
        # The opposite of what the passes would choose.
        is_saved = op is aten.gelu.default
        return CheckpointPolicy.MUST_SAVE if is_saved else CheckpointPolicy.MUST_RECOMPUTE

    report = check_backend(Checkpointed(policy), leaves((64, 32)))
    assert "inside.0" not in saved_modules(report)
    (kept, *_) = [t for t in report.graphs[0].saved_after if t.module == "inside.1"]
    assert kept.fate == "your checkpoint policy saves it"


@pytest.mark.parametrize("budget", [0.0, 0.5])
def test_a_memory_budget_decides_and_masks_are_still_packed(budget):
    model, args = convnet(), images()
    with torch._functorch.config.patch(activation_memory_budget=budget):
        report = check_backend(model, args)
    assert remarks(report, "RecomputeCheapActivations", applied=False)
    assert report.saved_bytes_after <= (0.5 * report.saved_bytes_before if budget else 0)


@WORKLOADS
def test_saved_tensor_hooks_that_move_what_is_saved(make, batch, compiler):
    model, args = make(), batch()
    expected = step(model, args)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        actual = step(compiled(model, compiler), args)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_saved_tensor_hooks_that_aot_autograd_inlines():
    pack, unpack = (torch.fx.symbolic_trace(f) for f in (lambda x: x.clone(), lambda x: x.clone()))
    model, args = convnet(), images()
    expected = step(model, args)
    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        actual = step(compiled(model), args)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@WORKLOADS
def test_compiled_autograd(make, batch):
    model, args = make(), batch()
    reference, backend = copy.deepcopy(model), Backend(compiler="eager")
    reference(*args).sum().backward()
    loss = torch.compile(model, backend=backend)(*args).sum()
    assert backend.report.saved_bytes_after < 0.15 * backend.report.saved_bytes_before
    with compiled_autograd._enable(torch.compile(backend=backend)):
        loss.backward()
    assert len(backend.report.graphs) > 1
    torch.testing.assert_close(gradients(model), gradients(reference), rtol=1e-4, atol=1e-4)


def test_cond(compiler):
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.left, self.right = convnet(), nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x, flag):
            return torch.cond(
                flag, lambda y: self.left(y).relu(), lambda y: self.right(y).sin(), (self.body(x),)
            )

    model = Branching()
    ours = compiled(model, compiler, fullgraph=True)
    for flag in (True, False):
        assert_same_step(ours, model, (*images(), torch.tensor(flag)))
    assert share_held(ours, model, (*images(), torch.tensor(True))) < 0.1


def test_values_that_are_not_finite_spread_as_in_stock(compiler):
    def model(x):
        pooled = F.max_pool2d(F.conv2d(x, weight).relu(), 3, 2, 1)
        return F.leaky_relu(pooled), x.abs(), x.clamp(-1, 1), F.hardtanh(x * 2)

    weight, (x,) = torch.randn(16, 3, 1, 1), images()
    for image, value in zip(x, [torch.nan, torch.inf, -torch.inf], strict=False):
        image[0, 3, 3] = image[:, 8:, 8:] = value
    args = (x.requires_grad_(),)
    assert_same_step(compiled(model, compiler), stock_compiled(model, compiler), args)


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_loss_that_is_not_finite_shows_in_the_gradients(value):
    model = LanguageModel()
    model.embedding.weight.data[5, 0] = value
    (loss,), found = step(compiled(model), tokens())
    assert not loss.isfinite()
    assert not any(gradient.isfinite().all() for gradient in found)


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_empty_batch(dynamic):
    check_backend(convnet(), images(0), dynamic=dynamic)
    check_backend(mlp(), leaves((0, 32)), dynamic=dynamic)
    check_backend(LanguageModel(), (torch.zeros(0, dtype=torch.int64),), dynamic=dynamic)


INDUCTOR_HOOKS = ["pre_grad_custom_pass", "joint_custom_pre_pass", "joint_custom_post_pass"]
INDUCTOR_HOOKS += ["post_grad_custom_pre_pass", "post_grad_custom_post_pass"]


@pytest.mark.needs_both_compilers
def test_the_users_inductor_passes_run_beside_ours(compiler):
    ran = set()
    options = {name: lambda graph, name=name: ran.add(name) for name in INDUCTOR_HOOKS}
    report = check_backend(nn.AvgPool2d(2), leaves((2, 3, 8, 8)), compiler, options=options)
    assert ran == set(INDUCTOR_HOOKS)
    assert remarks(report, "PruneSavedInputs")


def test_steps_leave_nothing_behind():
    class WithLogits(LanguageModel):
        def forward(self, tokens):
            logits = F.linear(self.embedding(tokens), self.embedding.weight)
            return F.cross_entropy(logits, tokens), logits

    def tensors_after(steps):
        for _ in range(steps):
            (language(*tokens())[0] + vision(*images()).sum()).backward()
        gc.collect()
        return sum(type(item) is torch.Tensor for item in gc.get_objects())

    language, vision = compiled(WithLogits()), compiled(convnet())
    assert tensors_after(2) == tensors_after(5)
