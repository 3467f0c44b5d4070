import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxpasses
from fxpasses import config

from ..helpers import assert_same_step, check_backend, export, leaves, line_of, remarks, tile_from

NAME = "ChunkCrossEntropy"
BATCH, LENGTH, WIDTH, CLASSES = 3, 11, 8, 50


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch, device):
    tile_from(monkeypatch, device, 7 * CLASSES * 4)
    # So that these few bytes count as a gain.
    monkeypatch.setattr(config, "LEAST_BYTES_SPARED_BY_TILES", -(2**16))


def padded_labels(logits, labels):
    labels = F.pad(labels, (0, 1), value=-100)[..., 1:].contiguous()
    return F.cross_entropy(logits.float().view(-1, CLASSES), labels.view(-1))


LOSSES = {
    "padded_labels": padded_labels,
    "shifted_logits": lambda logits, labels: F.cross_entropy(
        logits[..., :-1, :].contiguous().view(-1, logits.size(-1)), labels[..., 1:].reshape(-1)
    ),
    "classes_second": lambda logits, labels: F.cross_entropy(
        logits[:, :-1].transpose(1, 2), labels[:, 1:]
    ),
    "scaled_sum": lambda logits, labels: (
        nn.CrossEntropyLoss(reduction="sum")(logits.flatten(0, 1), labels.flatten()) / 7
    ),
    "own_ignore_index": lambda logits, labels: F.cross_entropy(
        logits.permute(0, 2, 1), labels.clamp(min=2), ignore_index=2
    ),
}


class Model(nn.Module):
    def __init__(self, loss=padded_labels, bias=False, tied=False, also=None):
        super().__init__()
        self.embed, self.head = nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, CLASSES, bias)
        self.loss, self.also = loss, also
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens, labels):
        logits = self.head(self.embed(tokens).tanh())
        loss = self.loss(logits, labels)
        return (loss, self.also(logits)) if self.also else loss


def batch(size=BATCH, length=LENGTH):
    tokens, labels = torch.randint(CLASSES, (2, size, length)).unbind()
    return tokens, torch.where(labels % 5 == 0, -100, labels)


def check_chunked(model, compiler="eager", **options):
    report = check_backend(model, batch(), compiler, fullgraph=True, **options)
    assert len(remarks(report, NAME)) == 1
    (graph,) = report.graphs
    assert any(CLASSES in t.example_shape and t.nbytes > 4000 for t in graph.saved_before)
    assert not any(CLASSES in t.example_shape and t.nbytes > 4000 for t in graph.saved_after)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", LOSSES)
def test_each_way_to_write_the_loss(name, dynamic):
    check_chunked(Model(LOSSES[name], bias=True), dynamic=dynamic)


def test_a_tied_head(compiler):
    check_chunked(Model(tied=True), compiler)


@pytest.mark.parametrize("also", [None, lambda logits: logits])
def test_a_frozen_head_with_masked_classes(also):
    model = Model(lambda x, y: padded_labels(x, y.where(y >= 20, -100)), bias=True, also=also)
    model.head.requires_grad_(False).bias[:20] = -torch.inf
    check_chunked(model)


@pytest.mark.parametrize("also", [lambda logits: logits, lambda logits: logits.argmax(-1)])
def test_logits_that_are_returned_or_read(also, compiler):
    check_chunked(Model(bias=True, also=also), compiler)


def test_unused_returned_logits_get_no_gradient_of_zeros():
    compiled = torch.compile(Model(also=lambda x: x), backend=fxpasses.Backend(compiler="eager"))
    loss, logits = compiled(*batch())
    assert logits.requires_grad
    assert logits.mul_(2).grad_fn is not None
    with torch.profiler.profile(profile_memory=True) as trace:
        loss.backward()
    usage = "self_cpu_memory_usage" if logits.is_cpu else "self_device_memory_usage"
    assert 0 < max(getattr(event, usage) for event in trace.events()) < logits.nbytes


def test_symbolic_sizes_compile_once():
    model, backend = Model(LOSSES["shifted_logits"]), fxpasses.Backend(compiler="eager")
    compiled = torch.compile(model, backend=backend, dynamic=True)
    for size in [(3, 11), (5, 13), (2, 4)]:
        assert_same_step(compiled, model, batch(*size))
    assert len(backend.report.graphs) == 1


def test_every_label_ignored():
    tokens, labels = batch()
    check_backend(Model(), (tokens, torch.full_like(labels, -100)))


def test_a_label_out_of_range_is_an_error(device):
    if device != "cpu":
        pytest.skip("a failed device assertion ends the process")
    tokens, labels = batch()
    with pytest.raises(RuntimeError, match="out of bounds"):
        torch.compile(Model(), backend=fxpasses.Backend(compiler="eager"))(
            tokens, labels * 0 + CLASSES
        )


def gradients(model, run):
    model.zero_grad()
    run()
    return torch.cat(
        [parameter.grad.flatten() for parameter in model.parameters() if parameter.requires_grad]
    )


@pytest.mark.parametrize("also", [None, lambda logits: logits])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("trains_head", [False, True])
def test_autocast_with_a_loss_scaler(trains_head, dtype, also, device):
    model, args = Model(bias=True, also=also), batch()
    model.head.requires_grad_(trains_head)
    backend = fxpasses.Backend(compiler="eager")

    def train(forward):
        scaler = torch.amp.GradScaler(device, init_scale=2.0**24)
        with torch.autocast(device, dtype):
            out = forward(*args)
        # Unscaled, these gradients would all be zero in float16.
        scaler.scale((out[0] if also else out) * 1e-7).backward()

    ours = gradients(model, lambda: train(torch.compile(model, backend=backend)))
    eager = gradients(model, lambda: train(model))
    assert remarks(backend.report, NAME)
    assert (ours - eager).norm() < torch.finfo(dtype).eps * eager.norm()


def flat_loss(**options):
    return lambda logits, labels: F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


@pytest.mark.parametrize(
    ("options", "why"),
    [
        (
            {"loss": lambda x, y: torch.linalg.svdvals(x.flatten(0, 1)).sum()},
            "svd` needs them whole",
        ),
        ({"loss": lambda x, y: x}, "compute it inside the compiled function"),
    ],
)
def test_declines(options, why):
    report = check_backend(Model(**options), batch())
    assert not remarks(report, NAME)
    (remark,) = remarks(report, NAME, applied=False)
    assert why in remark.reason


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, y: F.cross_entropy(x, y[:, :1].expand(-1, CLASSES) % 9),
        lambda x, y: flat_loss()(x - x.roll(1, 1), y),
    ],
)
def test_a_loss_that_mixes_rows_takes_another_axis(loss):
    assert remarks(check_backend(Model(loss), batch()), NAME)


def test_a_graph_break_before_the_loss_is_named():
    def loss(logits, labels):
        torch._dynamo.graph_break()
        return padded_labels(logits, labels)

    (remark,) = remarks(check_backend(Model(loss), batch()), NAME, applied=False)
    assert "graph break" in remark.reason
    assert remark.source == line_of(loss, "graph_break")


def test_an_mlp_is_no_head():
    model = nn.Sequential(nn.Linear(WIDTH, CLASSES), nn.LayerNorm(CLASSES), nn.Linear(CLASSES, 2))
    assert NAME not in {r.pass_name for r in check_backend(model, leaves((40, WIDTH))).remarks}


def test_an_input_that_is_overwritten():
    def model(x, weight, labels):
        hidden = x * 2
        logits = F.linear(hidden, weight)
        hidden.zero_()
        return F.cross_entropy(logits, labels)

    args = (*leaves((40, WIDTH)), torch.randn(CLASSES, WIDTH), torch.randint(CLASSES, (40,)))
    assert remarks(check_backend(model, args), NAME)


def test_leaves_small_heads_and_exported_programs():
    assert "fxpasses" not in fxpasses.apply(export(Model(), batch())).graph_module.code
    assert not remarks(check_backend(Model(), batch(1, 4)), NAME)


def test_scoring_without_gradients():
    with torch.no_grad():
        assert remarks(check_backend(Model(), batch()), NAME)


def head_problem(trains_head):
    weight = torch.randn(CLASSES, WIDTH, requires_grad=trains_head)
    return (*leaves((40, WIDTH)), weight, *leaves(CLASSES), torch.randint(CLASSES, (40,)))


def assigned(logits, labels):
    kept = torch.zeros(2, *logits.shape)
    kept[0] = logits
    return F.cross_entropy(logits, labels) + kept.square().mean()


def scaled_through_data(logits, labels):
    logits.data.div_(2)
    return F.cross_entropy(logits, labels)


@pytest.mark.parametrize("loss", [assigned, scaled_through_data])
def test_writes_that_dynamos_graph_hides(loss):
    check_backend(lambda x, w, b, y: loss(F.linear(x, w, b), y), head_problem(True))


@pytest.mark.needs_both_compilers
def test_returned_logits_of_an_input_that_is_then_overwritten(compiler):
    def model(x, weight, bias, labels):
        hidden = x * 2
        logits = F.linear(hidden, weight, bias)
        return F.cross_entropy(logits, labels), logits, hidden.mul_(3)

    assert remarks(check_backend(model, head_problem(False), compiler), NAME)


@pytest.mark.parametrize("trains_bias", [False, True])
def test_a_row_that_is_sliced_off_does_not_spread_its_nan(trains_bias):
    def model(x, weight, bias, labels):
        return F.cross_entropy(F.linear(x, weight, bias)[:-1], labels[:-1])

    x, weight, bias, labels = head_problem(False)
    x.data[-1] = torch.nan
    args = x, weight, bias.requires_grad_(trains_bias), labels
    assert remarks(check_backend(model, args), NAME)


@pytest.mark.needs_both_compilers
def test_a_second_derivative_raises(compiler):
    x, weight, _, labels = head_problem(True)
    backend = fxpasses.Backend(compiler=compiler)
    loss = torch.compile(lambda x: F.cross_entropy(F.linear(x, weight), labels), backend=backend)(x)
    assert remarks(backend.report, NAME)
    with pytest.raises(RuntimeError, match=r"double backward|donated buffers"):
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        torch.autograd.grad(loss + slope.square().sum(), x)


@pytest.mark.parametrize("trained", ["x", "weight", "bias"])
@pytest.mark.parametrize("budget", [None, "min"])
def test_a_second_derivative_raises_though_logits_are_returned(trained, budget):
    def model(x, weight, bias):
        logits = F.linear(x + 1, weight, bias)
        return F.cross_entropy(logits, labels), logits

    *operands, labels = head_problem(True)
    names = ["x", "weight", "bias"]
    args = {n: t.requires_grad_(n == trained) for n, t in zip(names, operands, strict=True)}
    backend = fxpasses.Backend(compiler="eager", memory_budget=budget)
    loss, _ = torch.compile(model, backend=backend)(**args)
    assert remarks(backend.report, NAME)
    with pytest.raises(RuntimeError, match=r"double backward|donated buffers"):
        (slope,) = torch.autograd.grad(loss, args[trained], create_graph=True)
        torch.autograd.grad(loss + slope.square().sum(), args[trained])


def test_float16_reads_no_bias_that_was_updated_before_backward():
    def run(forward):
        x, weight, bias, labels = (t.detach().clone() for t in args)
        x, weight, bias = x.half().requires_grad_(), weight.half(), bias.half()
        loss = forward(x, weight, bias, labels)
        bias.neg_()
        return torch.autograd.grad(loss * 64, x)

    def model(x, weight, bias, labels):
        return F.cross_entropy(F.linear(x, weight, bias).float(), labels)

    args, backend = head_problem(False), fxpasses.Backend([NAME], "eager")
    ours = run(torch.compile(model, backend=backend))
    assert remarks(backend.report, NAME)
    torch.testing.assert_close(ours, run(model), rtol=1e-2, atol=1e-2)


def test_a_loss_that_is_only_logged():
    def model(x, weight, bias, labels):
        return x.sin(), F.cross_entropy(F.linear(x, weight, bias), labels).detach()

    assert remarks(check_backend(model, head_problem(True)), NAME)
