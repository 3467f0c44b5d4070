"""`ChunkCrossEntropy` on losses that it does not know by name."""

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch._dynamo import compiled_autograd
from torch.utils.checkpoint import checkpoint

import fxpasses
from benchmarks import loss_functions
from benchmarks.loss_functions import cross_entropy, preference, scores_of
from benchmarks.measure import memory
from fxpasses import _torch
from fxpasses.config import constants_for

from ..helpers import (
    assert_same_step,
    autograd_nodes,
    check_backend,
    export,
    remarks,
    slow,
    step,
    tile_from,
)

NAME = "ChunkCrossEntropy"
BATCH, LENGTH, WIDTH, CLASSES = 4, 24, 8, 1001


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch, device):
    tile_from(monkeypatch, device, 2**14)
    monkeypatch.setattr(constants_for(torch.device(device)), "usual_tile", 8)


@pytest.fixture
def empty_is_nan():
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def problem(trains_head=True, length=LENGTH, classes=CLASSES, width=WIDTH, dtype=None):
    hidden = torch.randn(BATCH, length, width, dtype=dtype, requires_grad=True)
    weight = (torch.randn(classes, width, dtype=dtype) / width**0.5).requires_grad_(trains_head)
    return hidden, weight, torch.randint(classes - 9, (BATCH, length))


def on_logits(loss):
    return lambda hidden, weight, ids: loss(F.linear(hidden, weight), ids)


def focal(logits, ids):
    scores = scores_of(logits, ids)
    return (-((1 - scores.exp()) ** 2) * scores).mean()


def indexed(logits, ids):
    rows = logits.flatten(0, 1).log_softmax(-1)
    return -rows[torch.arange(len(rows)), ids.flatten() - 3].mean()


def halves(logits, ids):
    first, second = (scores_of(*pair) for pair in zip(logits.chunk(2), ids.chunk(2), strict=True))
    return -F.logsigmoid((first - second).mean(-1)).mean()


def with_metrics(logits, ids):
    in_top = (logits.topk(3).indices == ids[..., None]).any(-1)
    return cross_entropy(logits, ids), logits.argmax(-1), in_top, logits.detach().max()


def low_rank_head(hidden, weight, ids):
    adapter = F.linear(hidden[..., :2].sin(), weight[:, 2:4].cos())
    return cross_entropy(F.linear(hidden, weight.detach()) + 2 * adapter, ids)


def learned_temperature(hidden, weight, ids):
    return cross_entropy(F.linear(hidden, weight) * hidden[0, 0, 0].exp(), ids)


def with_bias(hidden, weight, ids):
    return cross_entropy(hidden @ weight.T + weight[:, 0].sin(), ids)


def jensen_shannon(hidden, weight, ids):
    student = F.linear(hidden, weight).log_softmax(-1)
    teacher = F.linear(hidden.detach().flip(1), weight.detach()).log_softmax(-1)
    mean = torch.logaddexp(student, teacher)
    each = sum((p.exp() * (p - mean)).sum(-1) for p in (student, teacher))
    return each[:, 1:].mean()


def temperature_in_place(logits, ids):
    logits = logits[:, :-1]
    logits.div_(0.7)
    return -scores_of(logits, ids[:, 1:]).mean()


def banned_classes(logits, ids):
    logits[..., -9:] = -torch.inf
    return cross_entropy(logits, ids)


def entropy_in_pieces(logits, ids):
    logs = (piece.log_softmax(-1) for piece in (logits / 2).flatten(0, 1).split(28))
    entropy = torch.cat([-(each.exp() * each).sum(-1) for each in logs])
    return cross_entropy(logits, ids) - entropy.mean()


def sums_of_slices(logits, ids):
    rows = logits.flatten(0, 1)
    return sum(
        rows[i : i + 40].softmax(-1).square().sum() * (i + 2) for i in range(0, len(rows), 40)
    )


def head_on_pieces(hidden, weight, ids):
    pairs = zip(hidden.split(10, 1), ids.split(10, 1), strict=True)
    return sum(cross_entropy(F.linear(piece, weight) / 2, own) for piece, own in pairs)


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-1e-3, 1e-3)


# Each with how often a trained head's matmul runs, and a frozen one's.
LOSSES = {
    **{name: (loss, 1, 1) for name, loss in loss_functions.LOSSES.items()},
    "preference": (preference, 2, 1),
    "halves": (on_logits(halves), 2, 1),
    "clipped": (on_logits(lambda x, y: cross_entropy(Clipped.apply(x), y)), 2, 2),
    "perplexity": (on_logits(lambda x, y: (cross_entropy(x, y) / 9).exp()), 1, 1),
    "for each token": (on_logits(lambda x, y: cross_entropy(x, y, reduction="none")), 2, 1),
    "class weights": (
        on_logits(lambda x, y: cross_entropy(x, y, weight=torch.arange(x.size(-1)) % 3 + 1.0)),
        *(1, 1),
    ),
    "nll_loss": (on_logits(lambda x, y: F.nll_loss(x.log_softmax(-1).transpose(1, 2), y)), 1, 1),
    "padded vocabulary": (on_logits(lambda x, y: cross_entropy(x[..., : CLASSES - 9], y)), 1, 1),
    "every other row": (on_logits(lambda x, y: cross_entropy(x[1:, ::2], y[1:, ::2])), 1, 1),
    "binary": (
        on_logits(
            lambda x, y: F.binary_cross_entropy_with_logits(
                x, (torch.arange(x.size(-1)) == y[..., None]).float()
            )
        ),
        *(1, 1),
    ),
    "einsum": (lambda h, w, y: cross_entropy(torch.einsum("btd,vd->btv", h, w), y), 1, 1),
    "shifted hidden": (lambda h, w, y: cross_entropy(F.linear(h[:, :-1], w), y[:, 1:]), 1, 1),
    "checkpointed": (lambda *a: checkpoint(loss_functions.plain, *a, use_reentrant=False), 1, 1),
    **{loss.__name__: (on_logits(loss), 1, 1) for loss in (focal, indexed, with_metrics)},
    **{
        loss.__name__: (on_logits(loss), 1, 1)
        for loss in (temperature_in_place, banned_classes, entropy_in_pieces, sums_of_slices)
    },
    **{
        loss.__name__: (loss, 1, 1)
        for loss in (low_rank_head, learned_temperature, with_bias, jensen_shannon, head_on_pieces)
    },
}


def assert_chunked(report, runs):
    assert not remarks(report, NAME, applied=False)
    assert {"no matmul runs twice" in r.reason for r in remarks(report, NAME)} == {runs == 1}
    assert all(row.nbytes < BATCH * LENGTH * CLASSES for row in report.graphs[0].saved_after)


@pytest.mark.parametrize("name", LOSSES)
def test_a_trained_head(name):
    loss, runs, _ = LOSSES[name]
    assert_chunked(check_backend(loss, problem(), fullgraph=True), runs)


@pytest.mark.parametrize("name", ["preference", "for each token", "shifted hidden", "halves"])
def test_a_frozen_head(name):
    loss, _, runs = LOSSES[name]
    assert_chunked(check_backend(loss, problem(trains_head=False), fullgraph=True), runs)


@pytest.mark.parametrize("name", ["smoothed", "preference", "distilled", "padded vocabulary"])
def test_every_length_takes_one_graph(name):
    loss, runs, _ = LOSSES[name]
    backend = fxpasses.Backend(compiler="eager")
    compiled = torch.compile(loss, backend=backend, dynamic=True)
    for length in (LENGTH, 37, 5):
        assert_same_step(compiled, loss, problem(length=length))
    assert len(backend.report.graphs) == 1
    assert_chunked(backend.report, runs)


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_rows_that_the_data_choose():
    def loss(hidden, weight, ids):
        is_kept = ids % 3 == 0
        return F.cross_entropy(F.linear(hidden[is_kept], weight), ids[is_kept])

    assert remarks(check_backend(loss, problem(), fullgraph=True), NAME)


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_logits_whose_rows_a_mask_picks(compiler):
    def loss(logits, ids):
        is_kept = ids[:, 1:] % 3 == 0
        return F.cross_entropy((logits[:, :-1] / 2)[is_kept], ids[:, 1:][is_kept])

    assert_chunked(check_backend(on_logits(loss), problem(), compiler, fullgraph=True), 1)


def test_pieces_that_are_reshaped_differently_stay_apart():
    def loss(logits, ids):
        first, second = logits.chunk(2)
        pieces = first.view(2, LENGTH, 7, -1), second.view(2, LENGTH, 11, -1)
        return sum(piece.softmax(-1).square().sum() for piece in pieces)

    check_backend(on_logits(loss), problem())


def test_a_returned_slice_of_returned_logits_stays_their_view():
    def model(logits, ids):
        return cross_entropy(logits.sin(), ids), logits, logits[..., 3]

    compiled = torch.compile(on_logits(model), backend=fxpasses.Backend(compiler="eager"))
    _, logits, column = compiled(*problem())
    assert column.data_ptr() == logits[..., 3].data_ptr()
    assert torch.equal(column, logits[..., 3])


def test_a_head_whose_next_piece_needs_the_last_ones_result():
    def decode(hidden, weight, ids):
        first = F.linear(hidden[:, :12].flatten(0, 1), weight).logsumexp(-1, keepdim=True)
        return F.linear(hidden[:, 12:].flatten(0, 1) * first, weight).logsumexp(-1).sum()

    check_backend(decode, problem())


@pytest.mark.parametrize("has_bias", [False, True])
def test_a_head_that_is_padded_as_inductor_pads_it_on_a_gpu(has_bias):
    def loss(hidden, weight, ids):
        left, right = F.pad(hidden.flatten(0, 1), (0, 0, 0, 4)), F.pad(weight.T, (0, 7))
        bias = torch.cat([weight[:, 0].sin(), torch.zeros(7)])
        logits = torch.addmm(bias, left, right) if has_bias else left @ right
        return cross_entropy(logits[:-4][:, :-7].view(BATCH, LENGTH, -1), ids)

    with torch.no_grad():
        assert remarks(check_backend(loss, problem()), NAME)


@pytest.mark.inductor
@pytest.mark.parametrize("name", ["smoothed", "distilled"])
def test_generated_code_holds_a_fraction_of_the_logits(name, device):
    loss, args = LOSSES[name][0], problem(length=100)
    compiled = torch.compile(loss, backend="fxpasses")
    assert_same_step(compiled, loss, args)
    assert memory(lambda: compiled(*args), device).peak < 0.3 * 4 * BATCH * 100 * CLASSES


@pytest.mark.parametrize(
    ("name", "length", "compiler"),
    [
        pytest.param("plain", 40, "inductor", marks=pytest.mark.inductor),
        *((name, length, "eager") for name in ("plain", "preference") for length in (40, 200)),
        ("policy_with_entropy", 40, "eager"),
        ("with_bias", 40, "eager"),
    ],
)
def test_bfloat16_is_as_close_to_float64_as_eager(name, length, compiler, empty_is_nan):
    """The shorter ones go by classes, and the longer add up in float32."""
    loss, args = LOSSES[name][0], problem(length=length, width=64, dtype=torch.bfloat16)

    def gradients(function, dtype):
        given = [tensor.detach().to(dtype).requires_grad_() for tensor in args[:2]]
        return torch.autograd.grad(function(*given, args[2]), given)

    backend = fxpasses.Backend(compiler=compiler)
    ours = gradients(torch.compile(loss, backend=backend), torch.bfloat16)
    eager, exact = gradients(loss, torch.bfloat16), gradients(loss, torch.float64)
    assert remarks(backend.report, NAME)
    for actual, peer, expected in zip(ours, eager, exact, strict=True):
        assert (actual - expected).norm() <= 1.02 * (peer - expected).norm()


@pytest.mark.inductor
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.slow
def test_a_body_is_compiled_once_for_all_lengths(dtype, monkeypatch):
    compile_writing, compiled_bodies = _torch.inductor.compile_writing, []

    def counting(*args):
        compiled_bodies.append(args[0])
        return compile_writing(*args)

    monkeypatch.setattr(_torch.inductor, "compile_writing", counting)
    function = torch.compile(preference, backend="fxpasses", dynamic=True)
    for length in (40, 33, 51):
        args = problem(length=length, classes=1216, width=64, dtype=dtype)
        assert_same_step(function, preference, args, 1e-4 if dtype == torch.float32 else 3e-2)
    assert len(compiled_bodies) == len(set(compiled_bodies)) == 2


def test_a_second_loss_on_returned_logits():
    def model(hidden, weight, ids):
        logits = (F.linear(hidden, weight, weight[:, 0] * 2) / 3).tanh()
        return cross_entropy(logits, ids), logits

    report = check_backend(model, problem())
    assert remarks(report, NAME)
    assert "return the loss alone" in remarks(report, NAME, applied=False)[0].reason


def test_a_returned_layer_of_an_mlp_keeps_its_gradient_in_the_graph():
    def model(hidden, weight, _):
        wide = F.linear(hidden, weight)
        return wide.relu() @ weight, wide

    outputs = torch.compile(model, backend=fxpasses.Backend(compiler="eager"))(*problem())
    assert not any("Attach" in name for name in autograd_nodes(outputs[1]))


def test_an_exported_program_that_is_then_compiled():
    args = problem(dtype=torch.float64)
    assert remarks(check_backend(export(loss_functions.plain, args).module(), args), NAME)


def test_compiled_autograd_runs_the_loop_of_backward():
    args = problem()
    expected = torch.autograd.grad(preference(*args), args[:2])
    loss = torch.compile(preference, backend=fxpasses.Backend(compiler="eager"))(*args)
    with compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()
    torch.testing.assert_close([leaf.grad for leaf in args[:2]], expected)


def language_model(name):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": CLASSES}
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}
    kind = "granite" if name == "lora" else name
    config = hf.AutoConfig.for_model(kind, **sizes, **ids, tie_word_embeddings=False)
    model = hf.AutoModelForCausalLM.from_config(config)
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    return peft.get_peft_model(model, lora) if name == "lora" else model


@pytest.mark.parametrize("name", [slow("gemma2"), slow("cohere"), "lora"])
def test_heads_as_transformers_and_peft_write_them(name, device):
    model, ids = language_model(name), torch.randint(CLASSES, (BATCH, 64))
    backend = fxpasses.Backend(compiler="eager")
    compiled = torch.compile(model, backend=backend)

    def outputs(function):
        return step(lambda: function(input_ids=ids, labels=ids)[:2], (), list(model.parameters()))

    torch.testing.assert_close(outputs(compiled), outputs(model), rtol=1e-3, atol=1e-3)
    assert remarks(backend.report, NAME)
    assert backend.report.peak_bytes_after < 1.75 * 4 * ids.numel() * CLASSES


@pytest.mark.inductor
def test_tiles_shrink_where_the_bodys_code_takes_more_than_was_planned(device):
    """Inductor stores three tensors of this body that the model takes to be fused."""

    def loss(rows, columns, scale, bias):
        signs = 2 * torch.eye(len(rows)) - 1
        return -F.logsigmoid(signs * (rows @ columns.T * scale + bias)).mean()

    args = [torch.randn(shape, requires_grad=True) for shape in ((1024, 8), (1024, 8), (), ())]
    backend = fxpasses.Backend(memory_budget="min")
    compiled = torch.compile(loss, backend=backend)
    assert_same_step(compiled, loss, args)
    assert remarks(backend.report, NAME)
    assert memory(lambda: compiled(*args), device).peak <= backend.report.peak_bytes_after
