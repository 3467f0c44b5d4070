"""`host_budget`. With no GPU these run on a CPU whose copies end as late as they may."""

import contextlib
import gc
import itertools
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import fxpasses
from benchmarks.measure import peak_of
from fxpasses import config
from fxpasses.runtime.budget.segment_state import SegmentState
from fxpasses.runtime.offload import Offloaded
from fxpasses.runtime.offload import pool as pools

from ..backend.test_budget import (  # noqa: F401 (a fixture)
    Attention,
    Deep,
    assert_close,
    least_of,
    measured,
    rows,
    small_segments,
)
from ..helpers import slow
from .late_streams import LateStreams

HOST = 64 * 2**20
DEPTH = 8


@pytest.fixture(autouse=True)
def streams(monkeypatch, device):
    monkeypatch.setattr(config.constants_for(torch.device(device)), "usual_tile", 3)
    return LateStreams().install(monkeypatch) if device == "cpu" else None


@pytest.fixture
def pool(device):
    """Pinned beforehand, since a CPU's profiler would count that against the step."""
    found = pools.pool_for(HOST, torch.empty(0).device)
    found.reserve(HOST)
    assert found.bus
    yield found
    gc.collect()
    assert found.host().limit == HOST, "the step has not given all of it back"


def backend_of(budget, host=HOST, compiler="eager"):
    return fxpasses.Backend(compiler=compiler, memory_budget=budget, host_budget=host)


def plan_of(backend):
    return next(graph.plan for graph in reversed(backend.report.graphs) if graph.plan.limit)


@contextlib.contextmanager
def kept_on_the_device():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SegmentState, "offload", lambda self, overlaps=False: None)
        yield


def assert_same_bits(step, model):
    """Those of the same plan, with nothing moved."""

    def gradients():
        model.zero_grad()
        torch.manual_seed(1)
        step()
        return [each.grad for each in model.parameters()]

    found = gradients()
    with kept_on_the_device():
        torch.testing.assert_close(found, gradients(), rtol=0, atol=0)


@pytest.mark.parametrize("share", [slow("min"), 0.3])
def test_it_holds_a_budget_in_less_time_and_changes_no_bit(share, pool, compiler):
    model, x = Deep(lambda: Attention(0.1), depth=DEPTH), rows(512)
    whole = measured(model, model, x)[0]
    budget = share if share == "min" else int(share * whole)
    backends = backend_of(budget, None, compiler), backend_of(budget, HOST, compiler)
    plain, ours = (torch.compile(model, backend=each) for each in backends)
    (_, expected), (peak, gradients) = measured(plain, model, x), measured(ours, model, x)
    assert_close(gradients, expected)
    without, plan = map(plan_of, backends)
    assert peak <= plan.chosen.peak_bytes <= plan.limit
    assert plan.host.peak_bytes > 0 == without.host.peak_bytes
    if share == "min":
        assert plan.chosen.peak_bytes < without.chosen.peak_bytes
    else:
        assert plan.chosen.time < without.chosen.time
        assert plan.host.hidden_share > 0.9
        assert any(each.is_prefetched and each.offloads == "all" for each in plan.segments)
    assert_same_bits(lambda: ours(x).backward(), model)


def test_nothing_is_offloaded_that_need_not_be():
    model, x = Deep(), rows()
    for budget, host in (("1GB", HOST), (2 * least_of(model, x), "min")):
        torch.compile(model, backend=(backend := backend_of(budget, host)))(x).backward()
        assert plan_of(backend).host.peak_bytes == 0
        assert "nothing is offloaded" in str(backend.report)


def test_a_small_host_takes_some_inputs_and_the_rest_are_recomputed(device):
    model, x = Deep(depth=24), rows()
    host, expected = 4 * x.nbytes, measured(model, model, x)[1]
    pool = pools.pool_for(host, x.device)
    pool.reserve(host)
    backend = backend_of("min", host)
    peak, gradients = measured(torch.compile(model, backend=backend), model, x)
    plan = plan_of(backend)
    assert peak <= plan.chosen.peak_bytes < least_of(model, x)
    assert 0 < plan.host.peak_bytes <= pool.pinned_bytes <= host
    assert any(each.drops_input for each in plan.segments)
    assert_close(gradients, expected)


@pytest.mark.slow
def test_a_refusal_tells_what_host_would_do(pool):
    model, x = Deep(depth=24), rows()
    torch.compile(model, backend=(backend := backend_of("min")))(x).backward()
    with pytest.raises(fxpasses.MemoryBudgetError, match=r"host_budget leaves .* it would fit"):
        torch.compile(model, backend=backend_of(plan_of(backend).limit, x.nbytes))(x)


def retained(compiled, x):
    loss = compiled(x)
    loss.backward(retain_graph=True)
    loss.backward()


def summed(compiled, x):
    (compiled(x) + compiled(x)).backward()


def in_turn(compiled, x):
    for loss in [compiled(x), compiled(x)][::-1]:
        loss.backward()


def oldest_first(compiled, x):
    for loss in [compiled(x), compiled(x)]:
        loss.backward()


def abandoned(compiled, x):
    compiled(x)
    compiled(x).backward()


def test_it_holds_however_the_backwards_come(pool):
    model, x = Deep(depth=DEPTH), rows()
    budget = measured(model, model, x)[0] // 2
    compiled = torch.compile(model, backend=(backend := backend_of(budget)))
    for step in (retained, summed, in_turn, oldest_first, abandoned):
        model.zero_grad()
        assert peak_of(lambda s=step: s(compiled, x), x.device.type) <= budget
        assert plan_of(backend).host.peak_bytes
        found = [each.grad for each in model.parameters()]
        assert_same_bits(lambda s=step: s(compiled, x), model)
        model.zero_grad()
        step(model, x)
        assert_close(found, [each.grad for each in model.parameters()])


@pytest.mark.parametrize("half", ["forward", "backward"])
def test_an_exception_in_mid_step_leaves_nothing_behind(half, pool, streams, monkeypatch):
    def failing(self, *args):
        original(self, *args)
        if next(calls) == 3:
            raise KeyboardInterrupt

    model, x, calls = Deep(depth=DEPTH), rows(), itertools.count()
    whole, expected = measured(model, model, x)
    compiled = torch.compile(model, backend=backend_of(whole // 2))
    model.zero_grad()
    name = "send" if half == "forward" else "reload"
    original = getattr(Offloaded, name)
    monkeypatch.setattr(Offloaded, name, failing)
    with pytest.raises(KeyboardInterrupt):
        compiled(x).backward()
    gc.collect()
    assert pool.host().limit == HOST
    assert not (streams and streams.pending)
    peak, gradients = measured(compiled, model, x)
    assert peak <= whole // 2
    assert_close(gradients, expected)


def test_the_pool_stays_flat_over_changing_lengths():
    model, draw = Deep(depth=4), random.Random(0)
    budget = measured(model, model, rows(1024))[0] * 3 // 4
    compiled = torch.compile(model, backend=backend_of(budget, "8MiB"), dynamic=True)
    pool, pinned = pools.pool_for(2**23, torch.empty(0).device), []
    for length in [1024, *(draw.randint(512, 1024) for _ in range(99))]:
        compiled(rows(length)).backward()
        model.zero_grad()
        pinned.append(pool.pinned_bytes)
        assert pool.host().limit == 2**23
    assert 0 < pinned[20] == pinned[-1] <= 2**23


def test_views_come_back_with_their_base_and_their_bits(pool):
    base = torch.randn(64, 48, dtype=torch.complex64)
    views = [base.t()[3:, ::2], base.conj(), torch.view_as_real(base)[1], base[:1].expand(5, 48)]
    expected = [(each.clone(), each.stride(), each.storage_offset()) for each in views]
    tensors, offloaded = dict(enumerate(each.detach() for each in views)), Offloaded(pool)
    del base, views
    offloaded.send(tensors)
    assert not any(each.numel() for each in tensors.values())
    offloaded.reload()
    offloaded.wait()
    assert len({each.untyped_storage().data_ptr() for each in tensors.values()}) == 1
    for found, (values, *layout) in zip(tensors.values(), expected, strict=True):
        assert torch.equal(found, values)
        assert [found.stride(), found.storage_offset()] == layout


def test_the_pool_lends_each_byte_once():
    pool, draw, leases = pools.pool_for(3 * 2**19, torch.empty(0).device), random.Random(0), {}
    for value in range(200):
        if len(leases) > 6:
            del leases[draw.choice([*leases])]
        leases[value] = pool.take(draw.randint(1, 2**17))
        torch.cat([part.fill_(value) for part in leases[value].parts])
        assert all((part == key).all() for key, each in leases.items() for part in each.parts)
    assert pool.pinned_bytes <= 7 * 2**17


def test_memory_that_cannot_be_had_is_refused_before_the_step(monkeypatch):
    model, x = Deep(depth=DEPTH), rows()
    compiled = torch.compile(model, backend=backend_of("min", "3GB"))
    monkeypatch.setattr(pools, "free_on_host", lambda ranks=None: 1000)
    monkeypatch.setattr(SegmentState, "watch", None)
    with pytest.raises(fxpasses.HostMemoryError, match=r"only 1000 B is free"):
        compiled(x)


def test_a_step_that_waits_survives_a_refusal_of_the_next(monkeypatch):
    model, x = Deep(depth=DEPTH), rows()
    whole, expected = measured(model, model, x)
    compiled = torch.compile(model, backend=backend_of(whole, "1GB"))
    model.zero_grad()
    first = compiled(x)
    with monkeypatch.context() as patch, pytest.raises(fxpasses.HostMemoryError):
        patch.setattr(pools.PinnedPool, "_idle_bytes", lambda self: 0)
        patch.setattr(pools, "free_on_host", lambda ranks=None: 0)
        compiled(x)
    first.backward()
    assert_close([each.grad for each in model.parameters()], expected)


def test_auto_takes_a_share_of_what_this_rank_has(monkeypatch):
    monkeypatch.setattr("fxpasses.runtime.free_memory._left_by_containers", lambda: [2**32])
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert pools.PinnedPool("auto", torch.empty(0).device).host().limit == 0.75 * 2**30


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_it_offloads_under_data_parallelism(wrapper, pool, device):
    def gradients(model, compiled):
        peak = peak_of(lambda: compiled(x).backward(), device)
        return peak, [getattr(p.grad, "_local_tensor", p.grad) for p in model.parameters()]

    def built():
        torch.manual_seed(0)
        model = Deep(depth=12)
        if wrapper == "ddp":
            ddp = nn.parallel.DistributedDataParallel(model)
            ddp.register_comm_hook(None, noop_hook)  # The fake group returns no tensor.
            return model, ddp
        mesh = init_device_mesh(device, (1,))
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh)
        return model, model

    x = rows().requires_grad_()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        _, expected = gradients(*built())
        peaks = []
        for host in (None, HOST):
            model, wrapped = built()
            fxpasses.prepare(model, "min", host_budget=host, compiler="eager")
            peak, found = gradients(model, wrapped)
            assert_close(found, expected)
            peaks.append(peak)
    finally:
        dist.destroy_process_group()
    assert peaks[1] < peaks[0] - x.nbytes


def test_on_a_cpu_it_says_so(monkeypatch, device):
    if torch.cuda.is_available():
        pytest.skip("beside a GPU it is a warning")
    monkeypatch.setattr(config.CPU, "multiplications_per_byte_offloaded", 0)
    calls = (
        lambda: fxpasses.prepare(Deep(), host_budget="1GB"),
        lambda: fxpasses.explain(Deep(), (rows(),), host_budget="auto"),
        lambda: torch.compile(Deep(), backend="fxpasses", options={"host_budget": "1GB"})(rows()),
    )
    for call in calls:
        with pytest.raises(fxpasses.FxPassesError, match="this runs on the cpu device"):
            call()
    with pytest.raises(fxpasses.FxPassesError, match="host_budget=64 would be bytes"):
        fxpasses.Backend(host_budget=64)
