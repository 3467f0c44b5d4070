"""The model of memory, against brute force and against the allocator."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import fxpasses
from benchmarks.measure import memory
from fxpasses.config import CPU, constants_for
from fxpasses.liveness.estimate import estimate
from fxpasses.liveness.graph_pair import GraphPair
from fxpasses.liveness.lifetimes import across_graphs

from ..helpers import remarks, slow


def forward_estimate(function, *args):
    graph = make_fx(function, tracing_mode="fake")(*args).graph
    results = graph.output_node().all_input_nodes
    step = GraphPair(CPU, list(graph.nodes), results, reuses_buffers=False)
    return graph, estimate(step).forward


def random_products(seed):
    """Matmuls alone, which nothing fuses, among matrices of unequal sizes."""
    choose = random.Random(seed)
    lengths = [choose.randint(1, 9) for _ in range(3)]
    inputs = [torch.empty(rows, columns) for rows in lengths for columns in lengths]

    def function(*values):
        values = list(values)
        for _ in range(6):
            left = choose.choice(values[-6:])
            values.append(left @ choose.choice([v for v in values if len(v) == left.size(1)]))
        return choose.sample(values[-6:], 2)

    return function, inputs


@pytest.mark.parametrize("seed", range(20))
def test_without_fusion_it_is_the_count_for_an_order_no_worse_than_the_graphs(seed):
    function, inputs = random_products(seed)
    graph, totals = forward_estimate(function, *inputs)
    nodes = [node for node in graph.nodes if node.op == "call_function"]

    def counted(order):
        def alive_at(i):
            later = [*order[i:], graph.output_node()]
            alive = {operand for node in later for operand in node.all_input_nodes} & {*order[:i]}
            return sum(4 * node.meta["val"].numel() for node in (*alive, order[i]))

        return [alive_at(i) for i in range(len(order))]

    def is_possible(order):
        return not any(later in a.all_input_nodes for a, later in itertools.combinations(order, 2))

    assert totals[1:-1] in map(counted, filter(is_possible, itertools.permutations(nodes)))
    assert max(totals) <= max(counted(nodes))


@pytest.mark.parametrize(
    ("function", "tensors"),
    [
        (lambda x: (x * 2).sin().cos() + 1, 1),  # One loop.
        (lambda x: (x @ x).relu(), 1),  # It overwrites the product.
        (lambda x: (x @ x).relu() @ x, 2),
        (lambda x: [y := x @ x, y.relu()], 2),  # An output is never overwritten.
        (lambda x: (x @ x).flip(0).contiguous(), 2),  # Nor is what a loop reads out of order.
        (lambda x: (x * 2).exp().sum(1), 0),
    ],
)
def test_fusion_and_overwriting(function, tensors):
    x = torch.empty(64, 64, device="cpu")
    assert max(forward_estimate(function, x)[1]) // x.nbytes == tensors


def test_graphs_stack_up_and_leave_their_gradients():
    first, second = ([5, 3], [9, 2], 3), ([7, 4], [6, 1], 4)
    assert across_graphs([first, second]) == [[5, 3], [10, 7], [9, 4], [10, 3]]


def mlp():
    layers = nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128), nn.LayerNorm(128)
    model, x = nn.Sequential(*layers, nn.Linear(128, 128)), torch.randn(1024, 128)
    return model, lambda: model(x).square().mean()


def language_head(**options):
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 4096, bias=False))
    x, labels = torch.randn(1024, 64), torch.randint(4096, (1024,))
    return model, lambda: F.cross_entropy(model(x), labels, **options)


def two_graphs():
    first, second = (nn.Sequential(nn.Linear(256, 256), nn.GELU()) for _ in range(2))
    x = torch.randn(1024, 256)

    def loss():
        hidden = first(x)
        torch._dynamo.graph_break()
        return second(hidden).square().mean()

    return nn.ModuleList([first, second]), loss


def through_frozen(generator, discriminator, *shape):
    generator, noise = nn.Sequential(*generator), torch.randn(shape)
    discriminator = nn.Sequential(*discriminator).requires_grad_(False)
    return generator, lambda: F.softplus(-discriminator(generator(noise))).mean()


def gan_with_instance_norms():
    up = nn.Conv2d(3, 32, 3, 1, 1), nn.InstanceNorm2d(32), nn.ReLU(), nn.Conv2d(32, 3, 3, 1, 1)
    down = nn.Conv2d(3, 32, 4, 2, 1), nn.InstanceNorm2d(32), nn.LeakyReLU(), nn.Conv2d(32, 1, 4)
    return through_frozen(up, down, 8, 3, 64, 64)


def classes_in_the_middle():
    head, x = nn.Linear(256, 8000, bias=False), torch.randn(8, 256, 256, requires_grad=True)
    labels = torch.randint(8000, (8, 256))
    return head, lambda: F.cross_entropy(head(x).transpose(1, 2), labels)


def real_peak(model, loss, backend, device):
    compiled = torch.compile(loss, backend=backend)
    compiled().backward()
    model.zero_grad()
    return memory(compiled, device).peak


@pytest.mark.inductor
@pytest.mark.parametrize(
    "make",
    [mlp, gan_with_instance_norms, *map(slow, (language_head, two_graphs, classes_in_the_middle))],
)
def test_the_estimates_are_the_allocators_peaks(make, device):
    (model, loss), backend = make(), fxpasses.Backend()
    stock, ours = (real_peak(model, loss, each, device) for each in ("inductor", backend))
    assert ours <= stock
    assert backend.report.peak_bytes_before == pytest.approx(stock, rel=0.05)
    assert backend.report.peak_bytes_after == pytest.approx(ours, rel=0.05)


def gan_with_a_pixel_shuffle():
    up = nn.Conv2d(3, 128, 3, 1, 1), nn.PixelShuffle(2), nn.PReLU(), nn.Conv2d(32, 3, 3, 1, 1)
    down = nn.Conv2d(3, 32, 3, 1, 1), nn.LeakyReLU(), nn.AvgPool2d(2), nn.Conv2d(32, 1, 3)
    return through_frozen(up, down, 8, 3, 32, 32)


def outer_product():
    left, right, project = model = nn.ModuleList(map(nn.Linear, (32, 32, 1024), (32, 32, 32)))
    x = torch.randn(16, 96, 32)

    def loss():
        pairs = torch.einsum("sic,sjd->ijcd", left(x), right(x))
        return project(pairs.flatten(2) / 16).square().mean()

    return model, loss


@pytest.mark.inductor
@pytest.mark.slow
def test_a_generator_with_a_pixel_shuffle(device):
    (model, loss), backend = gan_with_a_pixel_shuffle(), fxpasses.Backend()
    peak = real_peak(model, loss, backend, device)
    assert backend.report.peak_bytes_after == pytest.approx(peak, rel=0.05)


@pytest.mark.inductor
def test_a_transposed_outer_product_is_planned_without_its_code(device, monkeypatch):
    monkeypatch.setattr(constants_for(torch.device(device)), "smallest_tiled_bytes", 2**40)
    model, loss = outer_product()
    planned = fxpasses.explain(loss, (), memory_budget="min").peak_bytes_after
    peak = real_peak(model, loss, fxpasses.Backend(memory_budget="min"), device)
    assert planned == pytest.approx(peak, rel=0.05)


@pytest.mark.inductor
@pytest.mark.slow
def test_label_smoothing_peaks_no_higher_than_stock(device):
    model, loss = language_head(label_smoothing=0.1)
    stock, ours = (real_peak(model, loss, each, device) for each in ("inductor", "fxpasses"))
    assert ours <= stock


def compile_only(function, args):
    def without_running(graph_module, inputs):
        backend(graph_module, inputs)
        return lambda *_: [None]

    backend = fxpasses.Backend(compiler="eager")
    torch.compile(function, backend=without_running)(*args)
    return backend.report


@pytest.mark.parametrize(("rows", "most_of_stock"), [(4608, 0.65), (65536, 0.5)])
def test_chunks_lower_the_peak_of_an_8b_models_trained_head(rows, most_of_stock):
    def loss(hidden, weight, labels):
        return F.cross_entropy(F.linear(hidden, weight).float(), labels)

    # The memory is never touched, and the graph never runs.
    operands = [
        torch.empty(n, 4096, dtype=torch.bfloat16, requires_grad=True) for n in (rows, 128256)
    ]
    report = compile_only(loss, (*operands, torch.zeros(rows, dtype=torch.int64)))
    assert remarks(report, "ChunkCrossEntropy", applied=True)
    assert report.peak_bytes_after <= report.peak_bytes_before * most_of_stock
