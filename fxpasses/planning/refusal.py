"""What to tell the user if no schedule meets a budget."""

import math
from collections import Counter, defaultdict

from ..errors import MemoryBudgetError, OutOfMemoryError
from ..graph.describe import dtype_name, source_of
from ..graph.values import example_sizes, tensors_in
from ..liveness.calls import Call
from ..liveness.lifetimes import Lifetime
from ..liveness.step_model import StepModel
from ..plan import Schedule
from .budget import Budget, format_bytes
from .search import Goal, search

MOST_SHARES = 6  # Rows that tell what is alive at a peak.


def refusal(model: StepModel, least: Schedule, budget: Budget, limit: int) -> MemoryBudgetError:
    earlier = sum(not call.is_eager for call in model.calls) - 1
    waiting = f", with {earlier} earlier call(s) that wait for backward," if earlier > 0 else ""
    if model.assumptions.retains or model.assumptions.earlier_gradients:
        waiting = ", with a backward that has retain_graph=True,"
    start = f"memory_budget={limit} ({format_bytes(limit)}) cannot be met:"
    if budget == "auto":
        start = f'The device would run out of memory. "auto" finds {format_bytes(limit)} free, and'
    lines = [
        f"{start} this step{waiting} needs at least memory_budget={least.peak} "
        f"({format_bytes(least.peak)}). At that peak:"
    ]
    lines += [f"{format_bytes(size):>12}  {text}" for text, size in shares_of_peak(model, least)]
    if any(size for call in model.calls for size, _ in list(call.alive.values())):
        lines.append(
            "Plans shrink little of eager code. TORCH_LOGS=graph_breaks tells why it is eager."
        )
    if any(call.had_gradients for call in model.calls):
        lines.append("Gradients that exist are not counted. A step that makes them needs more.")
    if host := model.assumptions.host.limit:
        enough = search(model.costs, limit, model.assumptions.retains, Goal.HOST, math.inf)
        more = (
            f"With {format_bytes(enough.host_bytes)} it would fit"
            if enough
            else "More would not help"
        )
        lines.append(f"The host_budget leaves {format_bytes(host)} for offloading. {more}.")
    rows = next((call.rows for call in model.calls if call.rows), 0)
    # All but the weights' gradients is taken to grow with the batch.
    fixed = min(model.gradient_bytes(), least.peak - 1)
    fitting = max(0, rows * (limit - fixed) // (least.peak - fixed))
    if fitting:
        lines.append(f"The batch has {rows} rows. About {fitting} of this length would fit.")
    elif rows:
        lines.append(f"The batch has {rows} row(s). Even one of this length is unlikely to fit.")
    kind = OutOfMemoryError if budget == "auto" else MemoryBudgetError
    return kind("\n".join(lines), least.peak, fitting)


def shares_of_peak(model: StepModel, schedule: Schedule) -> list[tuple[str, int]]:
    """The largest kinds of tensor at the peak, each with its bytes. They add up to the peak."""
    alive = model.at_peak(schedule)
    sizes: dict[str, list[int]] = defaultdict(list)
    for call, life in ((call, life) for call, lives in alive for life in lives):
        if life.nbytes and not call.is_eager:
            sizes[_described(life, call)].append(life.nbytes)
    rows = Counter({f"{len(found)} x {text}": sum(found) for text, found in sizes.items()})
    for size, line in [each for call in dict(alive) for each in list(call.alive.values())]:
        rows[f"left eager by torch.compile, {line}"] += size
    largest = rows.most_common(MOST_SHARES)
    rest = schedule.peak - sum(size for _, size in largest)
    return [*largest, ("smaller tensors, and a margin", rest)] if rest > 0 else largest


def _described(life: Lifetime, call: Call) -> str:
    node = life.node
    if life.kind == "gradient" and node.op == "placeholder":
        return "gradient of a weight or an input"
    tensor = tensors_in([node])[0]
    source = source_of(node) or next(filter(None, map(source_of, node.users)), "")
    where = f", {source}" if source else ""
    with call.chain.symbols.assuming(call.sizes):
        shape = list(example_sizes(tensor.shape))
    return f"{dtype_name(tensor.dtype)}{shape}, {life.kind}{where}"
