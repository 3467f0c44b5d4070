"""Steps that are not known in advance: a budget holds over them, or the user is told."""

import copy
import pickle
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxpasses
from benchmarks.measure import memory, peak_of
from fxpasses.config import constants_for
from fxpasses.runtime.budget.result_sizes import bytes_of_results
from fxpasses.transforms import STRATEGIES

from ..backend.test_budget import (  # noqa: F401 (a fixture)
    WIDTH,
    Deep,
    assert_close,
    least_of,
    measured,
    rows,
    small_segments,
    within,
)
from ..helpers import line_of, slow


@pytest.fixture(autouse=True)
def few_tiles(monkeypatch, device):
    """Hundreds would slow the profiler down."""
    monkeypatch.setattr(constants_for(torch.device(device)), "usual_tile", 3)


def test_a_size_that_depends_on_data_is_planned_when_it_is_known(compiler):
    def loss(x, keep):
        return model(x[keep])

    model, x = Deep(), rows(4096)
    budget = measured(model, model, x)[0] // 3
    compiled = within(budget, loss, compiler, fullgraph=True)
    compiled(x, torch.rand(4096) < 0.1).backward()
    with torch.compiler.set_stance("fail_on_recompile"):
        peaks = []
        for share in (0.1, 0.7):
            keep = torch.rand(4096) < share
            peak, gradients = measured(compiled, model, x, keep)
            assert_close(gradients, measured(loss, model, x, keep)[1])
            peaks.append(peak / share)
            assert peak <= budget
        assert peaks[0] > 1.3 * peaks[1]  # Few rows need not be repeated.
        for count in (0, 1):
            keep = torch.arange(4096) < count
            assert_close(*(measured(each, model, x, keep)[1] for each in (compiled, loss)))
    with pytest.raises(fxpasses.MemoryBudgetError, match=r"float32\[3000, "):
        within(budget // 3, loss, fullgraph=True)(x, torch.arange(4096) < 3000)


def scattered_back(blocks, x):
    """The write to `out` would cross any cut."""
    out, index = torch.zeros_like(x), (x[:, 0] > -2).nonzero()[:, 0]
    return out.index_add_(0, index, blocks(x[index]))


@pytest.mark.slow
def test_a_size_that_no_cut_can_wait_for_counts_at_its_bound():
    model, x = Deep(body=scattered_back), rows(4096)
    least = least_of(model, x, fullgraph=True)
    peak, gradients = measured(within(least, model, fullgraph=True), model, x)
    assert least / 1.5 < peak <= least
    assert_close(gradients, measured(model, model, x)[1])


def test_a_size_with_no_bound_is_refused_with_its_line():
    def loss(x, counts):
        out = torch.zeros(WIDTH)
        repeated = x.repeat_interleave(counts, 0)
        return out.add_(model.blocks(repeated).sum(0)).sum()

    model, args = Deep(), (rows(8), torch.arange(8))
    with pytest.raises(fxpasses.MemoryBudgetError, match=line_of(loss, "repeat_interleave")):
        within("1GB", loss, fullgraph=True)(*args)


@pytest.mark.parametrize("first", [slow("grad"), "backward"])
def test_it_holds_over_a_backward_that_retains_the_graph_and_the_next(first):
    def step(function):
        loss = function(x)
        if first == "grad":
            kept = torch.autograd.grad(loss, [*model.parameters()], retain_graph=True)
        else:
            kept = loss.backward(retain_graph=True)
        loss.backward()
        return kept

    model, x = Deep(depth=10), rows()
    step(model)
    expected = [p.grad for p in model.parameters()]
    least, refusals = least_of(model, x), 0
    for budget in (least, int(1.4 * least), 2 * least):
        model.zero_grad()
        try:
            assert peak_of(lambda b=budget: step(within(b, model)), x.device.type) <= budget
        except fxpasses.MemoryBudgetError as refused:
            assert "retain_graph" in str(refused)
            assert "eager code" not in str(refused)
            refusals, more = refusals + 1, refused.least_bytes
            model.zero_grad()
            assert peak_of(lambda b=more: step(within(b, model)), x.device.type) <= more
        assert_close([p.grad for p in model.parameters()], expected)
    assert refusals == 1


def test_it_outlasts_dynamos_limit_of_recompiles_and_leaves_that_alone():
    model = Deep(depth=2)
    budget = measured(model, model, rows())[0] * 3 // 4
    compiled = within(budget, model, dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=1):
        for count in (2047, 2048):
            assert measured(compiled, model, rows(count))[0] <= budget
        assert torch._dynamo.config.recompile_limit == 1
        with (
            torch._dynamo.config.patch(accumulated_recompile_limit=2),
            pytest.raises(fxpasses.MemoryBudgetError, match="left eager"),
        ):
            compiled(rows(2046))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(WIDTH, 64), nn.Linear(64, 1)

    def forward(self, x):
        states, _ = self.lstm(x)
        return self.head(states).sum()


def test_eager_code_is_refused_on_the_first_step_with_its_line_and_its_bytes():
    model, x = Recurrent(), torch.randn(64, 32, WIDTH)
    peak, expected = measured(model, model, x)
    compiled = torch.compile(model, backend="fxpasses", options={"memory_budget": "100kB"})
    with pytest.raises(fxpasses.MemoryBudgetError) as refused:
        compiled(x)
    line = line_of(Recurrent, "self.lstm(x)")
    assert re.search(rf"MiB  left eager by torch.compile, {line}", str(refused.value))
    assert peak / 1.3 < refused.value.least_bytes < 1.3 * peak
    assert_close(measured(within(2 * peak, model), model, x)[1], expected)
    with torch.no_grad(), pytest.raises(fxpasses.MemoryBudgetError, match="left eager"):
        compiled(x)


@torch.compiler.disable
def eagerly(x):
    return x.repeat(1, 4).sin().sin().view(-1, 4, WIDTH).sum(1)


@pytest.mark.parametrize(
    "body",
    [
        lambda blocks, x: blocks[1:](eagerly(blocks[0](x))),
        slow(lambda blocks, x: eagerly(blocks(x))),
    ],
    ids=["between", "after"],
)
def test_the_graphs_make_room_for_eager_code(body):
    model, x = Deep(body=body, depth=8), rows()
    whole, expected = measured(within("1GB", model), model, x)
    for _ in range(2):
        peak, gradients = measured(within(whole * 6 // 10, model), model, x)
        assert peak <= whole * 6 // 10
        assert_close(gradients, expected)


def test_eager_codes_locals_are_not_counted_in_its_backward():
    @torch.compiler.disable
    def loss(h):
        wide = [h.repeat(1, 8) for _ in range(6)]
        return sum(each.sum() for each in wide)

    model, x = Deep(body=lambda blocks, x: loss(blocks(x)), depth=1), rows()
    budget = int(1.1 * measured(within("min", model), model, x)[0])
    assert measured(within(budget, model), model, x)[0] <= budget


def test_a_whole_training_step_may_be_compiled():
    def step(x):
        model(x).backward()
        optimizer.step()
        optimizer.zero_grad()

    model, x = Deep(depth=1), rows(64)
    twin, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), 0.1)
    compiled = within("1MB", step)
    for _ in range(2):
        compiled(x)
        twin(x).backward()
        torch.optim.SGD(twin.parameters(), 0.1).step()
        twin.zero_grad()
    assert_close([*model.parameters()], [*twin.parameters()])


def test_a_compiled_model_can_be_copied_and_other_backends_are_left_alone():
    model, x = nn.Linear(WIDTH, 1), rows(4)
    compiled = torch.compile(model, backend="fxpasses", options={"memory_budget": "2kB"})
    for other in (copy.deepcopy(compiled), pickle.loads(pickle.dumps(within("2kB", model)))):
        with pytest.raises(fxpasses.MemoryBudgetError):
            other(rows(4096))
    assert torch.compile(lambda x: x, backend="eager").__code__.co_name == "compile_wrapper"
    assert_close(torch.compile(within("1GB", model), backend="eager")(x), model(x))


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = Deep(depth=2).blocks, nn.Linear(WIDTH, 400, bias=False)

    def forward(self, x):
        return self.head(self.body(x))


def test_logits_that_die_after_a_graph_break_are_not_counted_in_backward():
    def loss(x):
        logits = model(x)
        torch._dynamo.graph_break()
        return logits.sum()

    model, x = Language(), rows()
    peak, expected = measured(within("min", loss), model, x)
    budget = int(1.2 * peak)
    peak, gradients = measured(within(budget, loss), model, x)
    assert peak <= budget
    assert_close(gradients, expected)


def test_an_output_counts_in_backward_only_if_the_caller_keeps_it():
    model, x = Language(), rows()
    budget = least_of(model, x) - 2048 * 400 * 2
    compiled = within(budget, model)
    assert memory(lambda: compiled(x).sum(), x.device.type).peak <= budget
    kept = compiled(x)
    with pytest.raises(fxpasses.MemoryBudgetError, match=r"float32\[2048, 400\], saved"):
        kept.sum().backward()


@pytest.mark.slow
def test_threads_with_equal_budgets_each_have_their_own(device):
    def steps(_):
        with torch.device(device):
            for _ in range(5):
                loss = compiled(x)
                both.wait(60)
                assert_close(torch.autograd.grad(loss, [*model.parameters()]), expected)

    model, x, both = Deep(), rows(), threading.Barrier(2)
    compiled = within(least_of(model, x), model)
    expected = measured(compiled, model, x)[1]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(steps, range(2)))


@pytest.mark.parametrize("fused", [False, True])
def test_an_optimizers_step_before_backward_raises_where_a_weight_is_cast_again(fused, device):
    model, x = nn.Linear(256, 256), torch.randn(8, 256, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        loss = within("1GB", model)(x).sum()
    loss.backward(retain_graph=True)
    torch.optim.Adam(model.parameters(), fused=fused).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_segment_is_not_run_again_with_weights_that_have_changed(monkeypatch):
    monkeypatch.delitem(STRATEGIES, "tile")  # A rerun, which is whole, would make the peak.
    model, x = Deep(depth=6), rows()
    loss = within("min", model)(x)
    with torch.no_grad():
        for weight in model.blocks[0].parameters():
            weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(loss, model.blocks[1].up.weight)


@pytest.mark.parametrize("name", ["cross entropy", "eye"])
def test_without_generated_code_logits_are_never_whole(name):
    def loss(x):
        if name == "eye":
            return (head(x) - torch.eye(2048)).square().mean()
        return F.cross_entropy(head(x), labels)

    head, x, labels = nn.Linear(WIDTH, 2048), rows(), torch.randint(2048, (2048,))
    backend = fxpasses.Backend(compiler="eager", memory_budget="min")
    peak, gradients = measured(torch.compile(loss, backend=backend), head, x)
    assert peak <= backend.report.peak_bytes_after < 2048 * 2048 * 4 / 2
    assert_close(gradients, measured(loss, head, x)[1])


def test_gradients_that_exist_are_not_counted_again_unless_they_are_cleared():
    model, x = Deep(depth=12), rows(8)
    budget = least_of(model, x) // 2
    model(x).backward()
    compiled = within(budget, model)
    assert peak_of(lambda: compiled(x).backward(), x.device.type) <= budget
    loss = compiled(x)
    model.zero_grad()
    with pytest.raises(fxpasses.MemoryBudgetError):
        loss.backward()


def test_an_eager_view_that_no_schema_declares_is_no_new_memory():
    matrix, aten = torch.ones(512, 512), torch.ops.aten
    assert bytes_of_results(aten.neg.default, (matrix,), {}) == {matrix.device: matrix.nbytes}
    assert not bytes_of_results(aten._unsafe_view.default, (matrix, [-1]), {})


def test_it_holds_when_the_first_of_two_forwards_runs_backward_first():
    def step():
        for loss in [compiled(x), compiled(x)]:
            loss.backward()

    model, x = Deep(depth=8), rows()
    budget = measured(model, model, x)[0] // 2
    compiled = within(budget, model)
    model.zero_grad()
    assert peak_of(step, x.device.type) <= budget
