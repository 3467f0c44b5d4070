import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo import compiled_autograd
from torch.utils.checkpoint import checkpoint

import fxpasses
from benchmarks.measure import memory
from fxpasses import config
from fxpasses.config import constants_for

from ..helpers import assert_same_step, check_backend, leaves, remarks, step, stock_backend

NAME, WIDTH, DEPTH = "CutIntoSegments", 16, 4


@pytest.fixture(autouse=True)
def small_segments(monkeypatch, device):
    monkeypatch.setattr(constants_for(torch.device(device)), "smallest_segment_bytes", 1)
    monkeypatch.setattr(config, "FEWEST_REPEATED_STEPS", 4)


class Block(nn.Module):
    def __init__(self, inside=None, width=WIDTH):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.inside = inside() if inside else nn.GELU()

    def forward(self, x):
        return x + self.down(self.inside(self.up(x)))


class Deep(nn.Module):
    """`body(blocks, x)` runs the blocks."""

    def __init__(self, body=None, inside=None, depth=DEPTH, width=WIDTH):
        super().__init__()
        self.blocks = nn.Sequential(*(Block(inside, width) for _ in range(depth)))
        self.body = body or (lambda blocks, x: blocks(x))

    def forward(self, x):
        return self.body(self.blocks, x)


def rows(count=6):
    return leaves((count, WIDTH))


def compiled(model, compiler="eager", passes=None, **options):
    return torch.compile(model, backend=fxpasses.Backend(passes, compiler), **options)


def segments_behind(tensor):
    pending, seen = [tensor.grad_fn], set()
    for node in pending:
        pending += [child for child, _ in node.next_functions if child and child not in seen]
        seen.update(pending)
    return sum("CompiledFunction" in node.name() for node in set(pending))


def test_a_blocks_gradients_arrive_before_the_next_one_unpacks(compiler):
    model, events = Deep(), []
    for index, block in enumerate(model.blocks):
        for weight in block.parameters():
            weight.register_post_accumulate_grad_hook(lambda _, index=index: events.append(index))

    def unpack(tensor):
        events.append("unpack")
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(torch.detach, unpack):
        loss = compiled(model, compiler)(*rows()).sum()
    loss.backward()
    order = [event for event, _ in itertools.groupby(events)]
    assert order == ["unpack", 3, "unpack", 2, "unpack", 1, "unpack", 0]


def test_an_accumulating_step_holds_one_blocks_gradients(device):
    model, x = Deep(depth=8, width=128), torch.randn(4, 128)
    function = compiled(model)
    function(x).sum().backward()
    block = sum(weight.nbytes for weight in model.blocks[0].parameters())
    assert memory(lambda: function(x).sum(), device).peak < 1.5 * block


class Count(fxpasses.Pass):
    stage = "joint"
    graphs = 0

    def rewrite(self, graph_module):
        self.graphs += 1
        return False


def test_depth_does_not_add_compiles():
    counts = []
    for depth in (4, 12):
        spy = Count()
        check_backend(Deep(depth=depth), rows(), passes=[NAME, spy])
        counts.append(spy.graphs)
    assert counts[0] == counts[1] <= 3


def each(apply):
    def body(blocks, x):
        shared = x.sin()
        for block in blocks:
            x = apply(block, x, shared)
        return x

    return body


def skip_connections(blocks, x):
    earlier = []
    for block in blocks:
        x = block(x)
        earlier.append(x)
    return sum(y.sin() for y in earlier)


def all_returned(blocks, x):
    return list(itertools.accumulate(blocks, lambda y, block: block(y), initial=x))[1:]


def under_autocast(blocks, x):
    with torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False):
        return blocks(x)


def with_a_teacher(blocks, x):
    with torch.no_grad():
        target = blocks(x.flip(0))
    return blocks(x) * target


BODIES = {
    "plain": None,
    "each block twice": lambda blocks, x: blocks(blocks(x.repeat(20, 1))),
    "one block again and again": lambda blocks, x: blocks[0](blocks[0](blocks[0](x.repeat(9, 1)))),
    "a shared value": each(lambda block, x, shared: block(x * shared)),
    "skip connections": skip_connections,
    "all returned": all_returned,
    "transposed between": each(lambda block, x, _: block(x.t().contiguous().t())),
    "written in place": each(lambda block, x, _: block(x).relu_()),
    "checkpointed": each(lambda block, x, _: checkpoint(block, x, use_reentrant=False)),
    "autocast": under_autocast,
    "no_grad": with_a_teacher,
    "a size": each(lambda block, x, shared: block(x) / shared.size(0)),
}


@pytest.mark.parametrize(
    ("name", "dynamic"), [*((name, False) for name in BODIES), ("a size", True), ("autocast", True)]
)
def test_outputs_and_gradients_are_eagers(name, dynamic):
    model, args = Deep(BODIES[name]), rows()
    function = compiled(model, fullgraph=True, dynamic=dynamic)
    assert_same_step(function, model, args, tolerance=5e-2 if name == "autocast" else 1e-4)
    assert segments_behind(torch.utils._pytree.tree_leaves(function(*args))[-1]) > 1
    assert torch.is_grad_enabled()


def test_sizes_and_floats_that_vary_compile_once():
    class Scale(nn.Module):
        factor = 0.5

        def forward(self, x):
            return F.leaky_relu(x * self.factor, self.slope)

    def scale():
        module = Scale()
        module.factor, module.slope = 0.5 + torch.rand(()).item(), 0.25
        return module

    model = Deep(inside=scale)
    function = compiled(model, dynamic=True)
    assert_same_step(function, model, rows(5))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_step(function, model, rows(9))
    model.blocks[2].inside.factor, model.blocks[2].inside.slope = 3.0, 0.75
    assert_same_step(function, model, rows(7))
    assert segments_behind(function(*rows(7))) > 1


@pytest.mark.needs_both_compilers
def test_dropout_draws_stocks_masks(compiler):
    model, args = Deep(inside=nn.Dropout), rows()
    stock = torch.compile(model, backend=stock_backend(compiler))
    expected = step(stock, args), torch.rand(1)
    for _ in ("cold", "cached"):
        torch.compiler.reset()
        function = compiled(model, compiler)
        torch.testing.assert_close((step(function, args), torch.rand(1)), expected)
        assert segments_behind(function(*args)) > 1


def test_statistics_update_once():
    model, args = Deep(inside=lambda: nn.BatchNorm1d(2 * WIDTH)), rows()
    reference = copy.deepcopy(model)
    assert remarks(check_backend(model, args, reference=reference), NAME)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_retain_graph_and_compiled_autograd():
    model, args = Deep(), rows()
    reference, backend = copy.deepcopy(model), fxpasses.Backend(compiler="eager")
    (3 * reference(*args).sum()).backward()
    loss = torch.compile(model, backend=backend)(*args).sum()
    loss.backward(retain_graph=True)
    with compiled_autograd._enable(torch.compile(backend="eager")):
        (2 * loss).backward()
    assert segments_behind(loss) == DEPTH
    for ours, expected in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, expected.grad)


def test_where_nothing_repeats_it_cuts_for_the_peak():
    widths = [WIDTH, 64, 80, 72, 88, 60]
    model = nn.Sequential(*(nn.Linear(*pair) for pair in itertools.pairwise(widths)))
    assert remarks(check_backend(model, rows(2)), NAME)
    assert not remarks(check_backend(model, rows(2000)), NAME)


@pytest.mark.inductor
def test_a_loss_chunked_by_hand_is_as_frugal_as_in_eager(device):
    head, (hidden,), target = nn.Linear(WIDTH, 2000, False), rows(256), torch.randint(2000, (256,))

    def part(some, classes):
        return F.cross_entropy(head(some), classes, reduction="sum")

    def loss():
        pairs = zip(hidden.chunk(8), target.chunk(8), strict=True)
        return sum(checkpoint(part, *pair, use_reentrant=False) for pair in pairs)

    function = compiled(loss, "inductor")
    function().backward()
    assert memory(function, device).peak <= memory(loss, device).peak


def filling_a_tensor(blocks, x):
    kept = x.new_zeros(len(blocks), *x.shape)
    for block in blocks:
        x = block(x)
        kept[0] += x
    return kept


@pytest.mark.parametrize(
    ("body", "options", "why"),
    [
        (filling_a_tensor, {}, "written to would cross it"),
        (lambda blocks, x: blocks(x) * blocks(-x), {}, "share their weights"),
        (None, {"mode": "reduce-overhead"}, "CUDA graph"),
    ],
)
def test_declines_and_says_why(body, options, why):
    report = check_backend(Deep(body), rows(), **options)
    assert not remarks(report, NAME)
    assert any(why in remark.reason for remark in remarks(report, NAME, applied=False))


def test_small_graphs_and_inference_stay_whole_and_the_pass_can_be_left_out(monkeypatch, device):
    model, args = Deep(), rows()
    others = [item for item in fxpasses.default_passes() if type(item).__name__ != NAME]
    assert segments_behind(compiled(model, passes=others)(*args)) == 1
    with torch.no_grad():
        assert not remarks(check_backend(model, args), NAME)
    monkeypatch.undo()
    assert segments_behind(compiled(model)(*args)) == 1


def test_a_segments_result_counts_once_when_attention_is_repeated(device, monkeypatch):
    monkeypatch.setattr(constants_for(torch.device(device)), "most_attention_share", 1)

    def attend(block, x, _):
        heads = block.up(x).view(1, -1, 2, WIDTH).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2)
        return x + block.down(mixed.reshape(len(x), -1))

    report = check_backend(Deep(each(attend)), rows(64))
    output = 64 * WIDTH * 4
    assert remarks(report, NAME)
    assert report.graphs[0].live_after.forward[-1] <= report.held_bytes_after + 2 * output


def test_stock_saves_a_mask_that_each_block_makes_only_once():
    def body(blocks, x):
        mask = x.detach() @ x.detach().t() > -1
        for block in blocks:
            heads = block(x)[None, None]
            x = F.scaled_dot_product_attention(heads, heads, heads, attn_mask=mask)[0, 0]
        return x

    model, args = Deep(body, depth=8), rows(256)
    cut, whole = (check_backend(model, args, passes=p) for p in (None, ["PruneSavedInputs"]))
    assert remarks(cut, NAME)
    assert cut.saved_bytes_before == pytest.approx(whole.saved_bytes_before, rel=0.05)


def test_the_report_reads_as_one_model():
    model, args = Deep(depth=6), rows()
    report = check_backend(model, args)
    whole = check_backend(model, args, passes=["RecomputeCheapActivations"])
    (graph,) = report.graphs
    assert {row.module for row in graph.saved_after} >= {f"blocks.{i}.up" for i in range(6)}
    assert report.saved_bytes_after == whole.saved_bytes_after
    assert report.saved_bytes_before == whole.saved_bytes_before
    assert "blocks.*.up" in str(report)
    assert "blocks.3.up" not in str(report)


class Adapted(nn.Module):
    """Its second matmul widens as much as a head's does."""

    def __init__(self):
        super().__init__()
        self.base = nn.Linear(64, 64).requires_grad_(False)
        self.narrow, self.widen = nn.Linear(64, 2), nn.Linear(2, 64)

    def forward(self, x):
        return x + (self.base(x) + self.widen(self.narrow(x))).tanh()


def test_an_adapters_result_is_not_taken_for_logits():
    model = nn.Sequential(*(Adapted() for _ in range(DEPTH)))
    backend = fxpasses.Backend(compiler="eager", memory_budget="1GB")
    assert_same_step(torch.compile(model, backend=backend), model, leaves((512, 64)))
    report = backend.report
    assert len(remarks(report, NAME)) >= DEPTH - 2
