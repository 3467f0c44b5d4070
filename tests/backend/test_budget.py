"""`memory_budget` against the allocator."""

import copy
import functools
import pickle
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import fxpasses
from benchmarks.measure import memory
from fxpasses import config
from fxpasses._torch.symbols import TORCH
from fxpasses.config import constants_for

from ..helpers import Wrap, aten, line_of, remarks

WIDTH, DEPTH = 32, 4
RRELU = nn.RReLU if TORCH >= (2, 13) else nn.Identity  # Before, stock's gradient is not eager's.


@pytest.fixture(autouse=True)
def small_segments(monkeypatch, device):
    constants = constants_for(torch.device(device))
    monkeypatch.setattr(constants, "smallest_segment_bytes", 1)
    monkeypatch.setattr(constants, "smallest_tiled_bytes", 2**18)
    monkeypatch.setattr(config.WITH_BUDGET, "smallest_segment_bytes", 1)
    monkeypatch.setattr(constants, "multiplications_per_byte_spared", 0)  # Only budgets tile.
    monkeypatch.setattr(config, "FEWEST_REPEATED_STEPS", 4)
    monkeypatch.setattr(
        config, "MOST_STEPS_IN_TILES", 0
    )  # These narrow stacks stand for deep ones.


class Block(nn.Module):
    def __init__(self, inside=nn.GELU):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.inside = inside()

    def forward(self, x):
        return x + self.down(self.inside(self.up(x)))


class Attention(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.qkv, self.mlp, self.dropout = nn.Linear(WIDTH, 3 * WIDTH), Block(), dropout

    def forward(self, x):
        q, k, v = self.qkv(x).view(-1, 64, 3, 2, WIDTH // 2).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout)
        return self.mlp(x + heads.transpose(1, 2).reshape(x.shape))


class Deep(nn.Module):
    """`body(blocks, x)` runs the blocks."""

    def __init__(self, block=Block, body=lambda blocks, x: blocks(x), depth=DEPTH):
        super().__init__()
        self.blocks, self.body = nn.Sequential(*(block() for _ in range(depth))), body

    def forward(self, x):
        return self.body(self.blocks, x).square().mean()


def rows(count=2048):
    return torch.randn(count, WIDTH)


def within(budget, model, compiler="eager", **options):
    backend = fxpasses.Backend(compiler=compiler, memory_budget=budget)
    return torch.compile(model, backend=backend, **options)


def measured(function, model, *args):
    """The peak of one step, and its gradients."""
    model.zero_grad()
    torch.manual_seed(1)
    peak = memory(lambda: function(*args), args[0].device.type).peak
    return peak, [p.grad for p in model.parameters()]


def least_of(model, *args, **options):
    """For a step that starts without gradients."""
    model.zero_grad()
    with pytest.raises(fxpasses.MemoryBudgetError) as refused:
        within("1B", model, **options)(*args)
    return refused.value.least_bytes


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def test_each_budget_holds_from_the_first_step_and_a_lower_one_never_peaks_higher():
    model, x = Deep(depth=6), rows()
    whole, expected = measured(within("1GB", model), model, x)[0], measured(model, model, x)[1]
    least, peaks = least_of(model, x), []
    for budget in torch.linspace(least, whole, 4, dtype=torch.float64).long().tolist():
        peak, gradients = measured(within(budget, model), model, x)
        assert peak <= budget
        assert_close(gradients, expected)
        peaks.append(peak)
    assert peaks == sorted(peaks)
    assert peaks[0] < peaks[-1]


def test_the_least_is_below_checkpointing_every_block():
    def checkpointed(blocks, x):
        return functools.reduce(lambda x, b: checkpoint(b, x, use_reentrant=False), blocks, x)

    model, x = Deep(depth=8), rows()
    peer = copy.deepcopy(model)
    peer.body = checkpointed
    bound, expected = measured(peer, peer, x)
    peak, gradients = measured(within("min", model), model, x)
    assert peak < 0.8 * bound
    assert_close(gradients, expected)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        widths = [(3, 16), (16, 32), (32, 64), (96, 32), (48, 16)]
        self.blocks = nn.ModuleList(nn.Sequential(nn.Conv2d(a, b, 3, padding=1)) for a, b in widths)
        for block, (_, width) in zip(self.blocks, widths, strict=True):
            for kind in (nn.SiLU, nn.Tanh, nn.ReLU):
                block.extend([kind(), nn.Conv2d(width, width, 3, padding=1)])

    def forward(self, x):
        skips = []
        for block in self.blocks[:2]:
            skips.append(block(x).relu())
            x = F.avg_pool2d(skips[-1], 2)
        x = self.blocks[2](x)
        for block in self.blocks[3:]:
            x = block(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1))
        return x.square().mean()


@pytest.mark.slow
def test_it_cuts_under_skip_connections_and_counts_a_convolutions_copies():
    model, x = UNet(), torch.randn(8, 3, 64, 64)
    whole, expected = measured(model, model, x)
    backend = fxpasses.Backend(compiler="eager", memory_budget="min")
    peak, gradients = measured(torch.compile(model, backend=backend), model, x)
    assert peak <= backend.report.peak_bytes_after < whole
    assert len(remarks(backend.report, "CutIntoSegments")) >= 5
    assert_close(gradients, expected)


def relu_layers():
    return nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(WIDTH, WIDTH), nn.ReLU())))


def vgg_layers():
    layers = []
    for narrow, wide in (3, 16), (16, 32):
        layers += [nn.Conv2d(narrow, wide, 3, padding=1), nn.ReLU()]
        layers += [nn.Conv2d(wide, wide, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers)


@pytest.mark.parametrize(
    ("layers", "shape", "is_trained"),
    [
        (relu_layers, (4096, WIDTH), False),
        (vgg_layers, (4, 3, 64, 64), False),
        (vgg_layers, (4, 3, 64, 64), True),
    ],
)
def test_the_least_is_no_higher_than_with_no_budget_where_cuts_cost_more_than_they_give(
    layers, shape, is_trained, monkeypatch
):
    monkeypatch.setattr(config, "FEWEST_REPEATED_STEPS", 64)
    monkeypatch.setattr(constants_for(torch.get_default_device()), "smallest_tiled_bytes", 2**40)
    model = Deep(layers, depth=1).requires_grad_(is_trained)
    x = torch.randn(shape, requires_grad=True)
    bound, expected = measured(within(None, model), model, x)
    expected.append(x.grad)
    x.grad, backend = None, fxpasses.Backend(compiler="eager", memory_budget="min")
    peak, gradients = measured(torch.compile(model, backend=backend), model, x)
    assert peak < 1.01 * bound
    assert peak <= backend.report.peak_bytes_after
    assert_close([*gradients, x.grad], expected)
    if not is_trained:  # With trained weights either set of cuts may be the lower.
        declined = remarks(backend.report, "CutIntoSegments", applied=False)
        assert any("what crosses them would raise the peak" in each.reason for each in declined)


def test_dynamo_may_restart_while_cuts_are_compared(monkeypatch):
    monkeypatch.setattr(config, "FEWEST_REPEATED_STEPS", 64)

    def loss(x, rate):
        for _ in range(4):
            x = F.dropout(layer(x).relu(), rate, training=False) * rate
        return F.leaky_relu(x, rate).sum()

    layer, x = nn.Linear(WIDTH, WIDTH).requires_grad_(False), rows().requires_grad_()
    compiled = within("min", loss, dynamic=True)
    assert_close(*(torch.autograd.grad(f(x, 0.5), x) for f in (compiled, loss)))


def test_a_frozen_network_that_saves_much_is_still_cut():
    model = Deep(depth=8).requires_grad_(False)
    x = rows().requires_grad_()
    bound = measured(within(None, model), model, x)[0]
    assert measured(within("min", model), model, x)[0] < 0.6 * bound


def test_no_input_is_saved_only_to_make_an_output_again():
    def block():
        return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU()).requires_grad_(False)

    model, x = Deep(block, depth=8), rows().requires_grad_()
    model.blocks.extend(Block() for _ in range(4))
    backend = fxpasses.Backend(compiler="eager", memory_budget="1GB")
    torch.compile(model, backend=backend)(x)
    assert len(remarks(backend.report, "CutIntoSegments")) >= 10
    usual = fxpasses.explain(model, (x,)).saved_bytes_after
    assert backend.report.saved_bytes_after < usual + x.nbytes


def with_breaks(blocks, x):
    x = blocks[1](blocks[0](x))
    torch._dynamo.graph_break()
    return blocks[3](blocks[2](x))


def test_it_holds_across_a_graph_break():
    model, x = Deep(body=with_breaks), rows()
    whole, expected = measured(model, model, x)
    peak, gradients = measured(within(whole // 2, model), model, x)
    assert peak <= whole // 2
    assert_close(gradients, expected)


def test_it_holds_over_blocks_that_are_compiled_one_by_one():
    model, x = Deep(depth=8), rows()
    whole, expected = measured(model, model, x)
    backend = fxpasses.Backend(compiler="eager", memory_budget=whole // 2)
    for block in model.blocks:
        block.compile(backend=backend)
    for _ in range(2):
        peak, gradients = measured(model, model, x)
        assert whole / 8 < peak <= whole // 2
        assert_close(gradients, expected)


def test_it_holds_over_two_forwards_before_one_backward():
    model, x = Deep(), rows()
    whole, expected = measured(lambda x: model(x) + model(2 * x), model, x)
    compiled = within(whole // 3, model)
    doubled = 2 * x
    peak, gradients = measured(lambda x: compiled(x) + compiled(doubled), model, x)
    assert peak <= whole // 3
    assert_close(gradients, expected)


@pytest.mark.needs_both_compilers
def test_it_holds_at_other_sizes_with_no_recompile(compiler):
    model = Deep()
    budget, _ = measured(model, model, rows(400))
    compiled = within(budget, model, compiler, dynamic=True)
    compiled(rows(512)).backward()
    with torch.compiler.set_stance("fail_on_recompile"):
        for x in map(rows, (1536, 300, 1200)):
            peak, gradients = measured(compiled, model, x)
            assert peak <= budget
            assert_close(gradients, measured(model, model, x)[1])
        with pytest.raises(fxpasses.MemoryBudgetError, match=r"float32\[4096, "):
            compiled(rows(4096))


def test_a_forward_that_is_dropped_leaves_no_trace():
    model, x = Deep(), rows()
    compiled = within(least_of(model, x), model)
    for _ in range(3):
        compiled(x)
    with torch.no_grad():
        assert_close(compiled(x), model(x))


def test_a_refusal_comes_before_the_memory_is_taken_and_tells_what_would_do():
    model, x = Deep(), rows()
    compiled, caught = within("100 kb", model), []

    def refused():
        with pytest.raises(fxpasses.MemoryBudgetError) as error:
            compiled(x)
        caught.append(error.value)
        return torch.zeros((), requires_grad=True)

    assert memory(refused, x.device.type).peak < 100_000
    least, text = caught[0].least_bytes, str(caught[0])
    assert f"at least memory_budget={least}" in text
    assert re.search(rf"float32\[2048, \d+\].*{line_of(Block, 'self.down(')}", text)
    assert pickle.loads(pickle.dumps(caught[0])).least_bytes == least
    assert least / 1.3 < measured(within(least, model), model, x)[0] <= least
    model.zero_grad()
    with pytest.raises(fxpasses.MemoryBudgetError):
        within(least - 1, model)(x)


@pytest.mark.parametrize(
    "block",
    [
        lambda: Block(lambda: nn.Sequential(nn.GELU(), nn.Dropout(0.3))),
        lambda: Attention(dropout=0.3),
        lambda: Block(lambda: nn.Sequential(RRELU(), Wrap(lambda x: x * torch.rand_like(x)))),
        lambda: Block(lambda: nn.Sequential(nn.BatchNorm1d(4 * WIDTH), nn.ReLU())),
    ],
    ids=["dropout", "attention with dropout", "other random numbers", "batch norm"],
)
def test_gradients_buffers_and_the_generator_are_eagers(block):
    model, x = Deep(block), rows()
    twin = copy.deepcopy(model)
    whole, expected = measured(twin, twin, x)
    after = torch.rand(4)
    peak, gradients = measured(within("min", model), model, x)
    assert_close(
        (gradients, [*model.buffers()], torch.rand(4)), (expected, [*twin.buffers()], after)
    )
    assert peak < 0.8 * whole


@pytest.mark.inductor
def test_the_option_holds_in_generated_code_which_repeats_the_same_dropout():
    def step(budget):
        compiled = torch.compile(model, backend="fxpasses", options={"memory_budget": budget})
        return measured(compiled, model, x)

    model, x = Deep(lambda: Block(lambda: nn.Dropout(0.3))), rows()
    whole, expected = step("1GB")
    kib = whole * 3 // 4 // 1024
    peak, gradients = step(f"{kib} KiB")
    assert peak <= kib * 1024
    assert_close(gradients, expected)


CALLS = []


@torch.library.custom_op("fxpasses_tests::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    CALLS.append(x.shape)
    return 2 * x


counted.register_fake(torch.empty_like)
counted.register_autograd(lambda _, gradient: 2 * gradient)


def test_a_custom_operator_runs_once():
    model, x = Deep(lambda: Block(lambda: Wrap(lambda x: counted(x).sin()))), rows()
    expected = measured(model, model, x)[1]
    CALLS.clear()
    assert_close(measured(within("min", model), model, x)[1], expected)
    assert len(CALLS) == DEPTH


def test_backward_can_run_twice():
    model, x = Deep(), rows()
    expected = measured(model, model, x)[1]
    loss = within("min", model)(x)
    for _ in range(2):
        assert_close(torch.autograd.grad(loss, [*model.parameters()], retain_graph=True), expected)


def test_a_write_to_the_input_before_backward_changes_no_gradient():
    model, x = Deep(body=lambda blocks, x: blocks(x + 1)), rows()
    expected = measured(model, model, x)[1]
    loss = within("min", model)(x)
    x.zero_()
    assert_close(torch.autograd.grad(loss, [*model.parameters()]), expected)


def half_checkpointed(blocks, x, **options):
    return blocks[2:](checkpoint(blocks[:2], x, use_reentrant=False, **options))


def test_the_rest_is_planned_around_the_users_checkpoint():
    model, x = Deep(body=half_checkpointed, depth=6), rows()
    whole, expected = measured(model, model, x)
    peak, gradients = measured(within("min", model), model, x)
    assert peak < 0.7 * whole
    assert_close(gradients, expected)


def test_what_the_users_policy_saves_is_not_dropped():
    def policy(_, op, *args, **kwargs):
        is_kept = op is aten.addmm.default
        return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    model, x = Deep(body=functools.partial(half_checkpointed, context_fn=contexts)), rows()
    compiled = within("min", model)
    assert memory(lambda: compiled(x), x.device.type).held >= 2 * 4 * x.nbytes


def test_a_checkpoint_around_a_compiled_block_gets_the_same_tensors_twice():
    model, x = Deep(body=half_checkpointed), rows()
    expected = measured(model, model, x)[1]
    backend = fxpasses.Backend(compiler="eager", memory_budget="min")
    for block in model.blocks:
        block.compile(backend=backend)
    assert_close(measured(model, model, x)[1], expected)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"memory_budget": "lots"}, '"8GB", "7.5 GiB"'),
        ({"memory_budgets": "1GB"}, "Did you mean memory_budget"),
        ({"memory_budget": "1GB", "triton.cudagraphs": True}, "CUDA graph"),
    ],
)
def test_bad_options_name_the_cause(options, cause):
    with pytest.raises(fxpasses.FxPassesError, match=cause):
        torch.compile(Deep(), backend="fxpasses", options=options)(rows(4))
