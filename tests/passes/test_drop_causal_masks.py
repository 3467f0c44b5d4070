import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import fxpasses
from benchmarks.measure import memory
from fxpasses import config
from fxpasses.config import constants_for
from fxpasses.runtime.attention import loops
from fxpasses.runtime.attention.cover import TileKind, cover
from fxpasses.runtime.attention.mask import Mask, MaskProgram, MaskStep

from ..helpers import assert_same_step, leaves, remarks, slow, step, tile_from

NAME, LENGTH = "DropCausalMasks", 40
sdpa = F.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def short_tiles(monkeypatch, device):
    constants = constants_for(torch.device(device))
    monkeypatch.setattr(constants, "rows_of_a_mask_tile", 8)
    monkeypatch.setattr(constants, "multiplications_per_launch", 0)


@pytest.fixture
def calls(monkeypatch):
    """Those of the fused kernel in forward."""
    found, kernel = [], loops.fused_forward
    monkeypatch.setattr(loops, "fused_forward", lambda call: found.append(call) or kernel(call))
    return found


def places(ids):
    positions = torch.arange(ids.size(1))
    return positions[:, None], positions[None, :]


def causal(ids):
    rows, keys = places(ids)
    return keys <= rows


def padded(ids):
    return causal(ids) & (ids > 0)[:, None, None, :]


def packed(ids):
    return (causal(ids) & (ids[:, :, None] == ids[:, None, :])).unsqueeze(1)


def window(ids):
    rows, keys = places(ids)
    return padded(ids) & (rows - keys < 5)


def as_bias(mask, fill=-torch.inf):
    return torch.where(mask, 0.0, fill)


MASKS = {
    "padded": padded,
    "packed": packed,
    "window": window,
    "both ways": lambda ids: (ids > 0)[:, None, None].expand(-1, 1, ids.size(1), -1),
    "prefix": lambda ids: causal(ids) | (ids == 1)[:, None, None],
    "dilated": lambda ids: (places(ids)[0] - places(ids)[1]) % 3 == 0,
    "band": lambda ids: torch.ones(ids.size(1), ids.size(1)).tril(2).triu(-6).bool(),
    "least number": lambda ids: as_bias(packed(ids), torch.finfo(torch.float32).min),
    "a slope for each head": lambda ids: (
        torch.arange(4.0)[:, None, None] * (places(ids)[1] - places(ids)[0])
    ).masked_fill(~causal(ids), -torch.inf),
}


def documents(*rows):
    """Each row as the lengths of its runs. A negative one is padding."""
    runs = ([[(i + 1) * (n > 0)] * abs(n) for i, n in enumerate(row)] for row in rows)
    return torch.tensor([[each for run in row for each in run] for row in runs])


def operands(ids, key_heads=4, **options):
    batch, length = ids.shape
    return *leaves((batch, 4, length, 8), *[(batch, key_heads, length, 8)] * 2, **options), ids


def attending(make_mask, **options):
    return lambda query, key, value, ids: sdpa(query, key, value, make_mask(ids), **options)


def compiled(function, compiler="eager", budget="1GB", passes=(NAME,), **options):
    backend = fxpasses.Backend(passes, compiler, memory_budget=budget)
    return torch.compile(function, backend=backend, **options), backend


def checked(function, args=None, **options):
    ours, backend = compiled(function, **options)
    assert_same_step(ours, function, args or operands(documents([17, 23], [9, 20, -11])))
    return backend.report


@pytest.mark.parametrize("name", [n if i % 2 == 0 else slow(n) for i, n in enumerate(MASKS)])
def test_no_mask_is_saved_and_any_batch_is_right_with_one_compile(name):
    function, generator = attending(MASKS[name], scale=0.5), random.Random(0)
    ours, backend = compiled(function, dynamic=True)
    for length in (41, 23, 10, 57):
        cuts = [[0, *sorted(generator.sample(range(1, length), 2)), length] for _ in range(3)]
        signs = (1, 1, -1), (-1, 1, 1), (1, -1, 1)  # Padding at the end, the start and within.
        rows = (
            [(c[i + 1] - c[i]) * s[i] for i in range(3)] for c, s in zip(cuts, signs, strict=True)
        )
        assert_same_step(ours, function, operands(documents(*rows)))
    (graph,) = backend.report.graphs
    assert len(remarks(backend.report, NAME)) == 1 and not remarks(backend.report, NAME, False)
    assert all(saved.example_shape[-2:] != (41, 41) for saved in graph.saved_after)


def test_padding_at_the_end_and_packed_documents_need_no_mask_at_all(calls):
    checked(attending(padded), operands(documents([40], [29, -11])))
    checked(attending(packed), operands(documents([17, 23], [30, 10])))
    sizes = {(call.query.size(2), call.key.size(2), call.is_causal, call.bias) for call in calls}
    assert sizes == {(11, 29, False, None), *((n, n, True, None) for n in (40, 29, 17, 23, 30, 10))}


def test_a_window_skips_the_keys_outside_it(calls):
    checked(attending(window), operands(documents([40], [40])))
    assert max(call.key.size(2) for call in calls) == 8 + 4


def test_the_constant_triangle_becomes_the_causal_kernel(calls):
    (remark,) = remarks(checked(attending(causal)), NAME)
    assert "causal" in remark.reason and not calls


@pytest.mark.parametrize("is_expanded", [False, True])
def test_repeated_heads_are_read_once(is_expanded, calls):
    def repeated(heads):
        if not is_expanded:
            return heads.repeat_interleave(2, dim=1)
        return heads[:, :, None].expand(-1, -1, 2, -1, -1).reshape(2, 4, LENGTH, 8)

    def attend(query, key, value, ids):
        return sdpa(query, repeated(key), repeated(value), window(ids))

    checked(attend, operands(documents([40], [29, -11]), key_heads=2))
    assert all(call.query.size(1) == 2 * call.key.size(1) for call in calls) and calls


def test_a_few_heads_at_a_time_in_half_precision(monkeypatch, device, compiler):
    tile_from(monkeypatch, device, 256)
    function = attending(window, enable_gqa=True)
    *exact, ids = operands(documents([40], [29, -11]), key_heads=2)
    with torch.autocast(device, torch.bfloat16):
        actual, usual = (
            step(each, (*exact, ids)) for each in (compiled(function, compiler)[0], function)
        )
    expected = step(function, (*exact, ids))
    assert actual[0][0].dtype == torch.bfloat16
    for ours, theirs, right in zip(actual[1], usual[1], expected[1], strict=True):
        assert (ours - right).norm() < 1.5 * (theirs - right).norm()


def test_the_caller_may_overwrite_the_batch_before_backward():
    function, args = attending(packed), operands(documents([3, 14, 23], [2, 38]))
    expected = torch.autograd.grad(function(*args).square().sum(), args[:3])
    loss = compiled(function)[0](*args).square().sum()
    args[3].zero_()
    torch.testing.assert_close(torch.autograd.grad(loss, args[:3]), expected)


@pytest.mark.parametrize("is_bias", [False, True])
def test_a_mask_from_an_input_stays_but_its_tiles_are_skipped(is_bias, calls):
    given = packed(documents([17, 23], [30, 10]))
    given = as_bias(given) if is_bias else given
    (remark,) = remarks(checked(attending(lambda _: given)), NAME, applied=False)
    assert "comes into the graph whole" in remark.reason
    assert calls and all(call.is_causal for call in calls)


def test_the_caller_may_overwrite_a_whole_mask_before_backward(calls):
    *heads, ids = operands(documents([37], [29, -8]))
    expected = torch.autograd.grad(sdpa(*heads, mask := window(ids)).square().sum(), heads)
    loss = compiled(lambda *args: sdpa(*args), dynamic=True)[0](*heads, mask).square().sum()
    mask.zero_()
    torch.testing.assert_close(torch.autograd.grad(loss, heads), expected)
    assert calls


def written(ids):
    mask = causal(ids)
    mask[0].fill_(True)
    return mask


def with_its_own_kernel(*args):
    with sdpa_kernel(SDPBackend.MATH):
        return attending(padded)(*args)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (attending(written), "written to"),
        (attending(padded, dropout_p=0.5), "dropout"),
        (lambda q, k, v, ids: sdpa(q, k, v, q[..., :1] * causal(ids)), "gradient"),
        (lambda q, k, v, ids: sdpa(q, k, v[..., :4], padded(ids)), "width"),
        (lambda q, k, v, ids: sdpa(q, k[:1], v[:1], padded(ids)), "broadcast"),
        (with_its_own_kernel, "chooses"),
    ],
)
def test_what_cannot_be_proved_the_same_stays(function, reason):
    report = checked(function)
    (remark,) = remarks(report, NAME, applied=False)
    assert reason in remark.reason and not remarks(report, NAME)


def test_nothing_changes_without_a_budget():
    assert not remarks(checked(attending(padded), budget=None), NAME)


def written_out(query, key, value, bias, sinks=None, cap=None):
    scores = torch.matmul(query, key.transpose(2, 3)) * 0.3
    scores = (cap * torch.tanh(scores / cap) if cap else scores) + bias
    if sinks is None:
        return scores.softmax(-1) @ value, scores
    joined = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], dim=-1)
    weights = F.softmax(joined - joined.max(dim=-1, keepdim=True).values, dim=-1)[..., :-1]
    return F.dropout(weights, p=0.0) @ value, weights


@pytest.mark.parametrize("returns_weights", [False, True])
def test_sinks_are_fused_unless_the_weights_are_read(returns_weights, calls):
    def attend(query, key, value, ids, sinks):
        bias = as_bias(window(ids), torch.finfo(torch.float32).min)
        return written_out(query, key, value, bias, sinks)[: 1 + returns_weights]

    checked(attend, (*operands(documents([-9, 31], [29, -11])), *leaves(4)))
    assert bool(calls) != returns_weights


class Layers(nn.Module):
    """Every other one has a window."""

    def __init__(self, attend):
        super().__init__()
        self.layers, self.attend = nn.ModuleList(nn.Linear(16, 48) for _ in range(4)), attend

    def forward(self, x, ids):
        masks = [as_bias(make(ids), torch.finfo(torch.float32).min) for make in (packed, window)]
        for index, layer in enumerate(self.layers):
            heads = layer(x).view(1, -1, 3, 2, 8).permute(2, 0, 3, 1, 4)
            x = x + self.attend(*heads.unbind(), masks[index % 2]).transpose(1, 2).flatten(2)
        return x.square().mean()


@pytest.mark.parametrize(
    "attend",
    [sdpa, slow(lambda *args: written_out(*args, cap=5)[0])],
    ids=["fused", "with a soft cap"],
)
def test_a_step_takes_less_than_one_mask_and_holds_its_budget(
    attend, monkeypatch, device, compiler
):
    tile_from(monkeypatch, device, 2**21)
    monkeypatch.setattr(constants_for(torch.device(device)), "rows_of_a_mask_tile", 64)
    monkeypatch.setattr(config, "FEWEST_REPEATED_STEPS", 4)
    model, args = Layers(attend), (torch.randn(1, 1024, 16), documents([700, 324]))
    ours, backend = compiled(model, compiler, "min", passes=None)
    assert_same_step(ours, model, args)
    peak = memory(lambda: ours(*args), device).peak
    assert peak <= backend.report.peak_bytes_after < 1024**2 * 4
    assert len(backend.report.graphs[0].plan.segments) >= 4


@pytest.mark.parametrize("seed", range(3))
def test_tiles_cover_each_row_once_and_tell_the_truth_about_any_mask(seed):
    generator, program = (
        random.Random(seed),
        MaskProgram([[0, 1, 2, 3]], [MaskStep("to", ["0"], "bool")], 1),
    )
    for _ in range(60):
        rows, keys = generator.randint(2, 40), generator.randint(2, 40)
        mask = torch.zeros(2, 1, rows, keys, dtype=torch.bool)
        for sample in mask[:, 0]:
            start, stop, growth = 0, 0, 1
            for row in sample:
                if generator.random() < 0.15:
                    start, growth = generator.randrange(keys), generator.randint(0, 1)
                    stop = start + generator.choice([0, 0, 1, 5])
                stop += growth
                row[start:stop] = True
                row[generator.randrange(keys)] ^= generator.random() < 0.03
        rebuilt, counts = torch.zeros_like(mask), torch.zeros(2, rows)
        for sample, *bounds, kind in cover(
            Mask(program.text(), [mask], mask.device), rows, keys, 1
        ):
            place = slice(None) if sample < 0 else sample, 0, slice(*bounds[:2]), slice(*bounds[2:])
            ones = torch.ones_like(mask[place])
            rebuilt[place] = {TileKind.MASKED: mask[place], TileKind.CAUSAL: ones.tril()}.get(
                kind, ones
            )
            counts[place[0], place[2]] += 1
            assert kind != TileKind.CAUSAL or ones.size(-1) == ones.size(-2)
        assert torch.equal(rebuilt, mask) and (counts == 1).all()


def test_inside_the_users_checkpoint(calls):
    def attend(query, key, value, ids):
        return checkpoint(sdpa, query, key, value, packed(ids), use_reentrant=False)

    checked(attend)
    assert calls
