"""A segment's forward and backward after the partitioner, seen as one graph again."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Node, map_arg

from ..graph.joint import gradient_nodes, mutated_inputs
from ..graph.meta import ANCHOR, PRIVATE_COPY, WHY_SAVED
from ..graph.nodes import ancestors, data_users, inputs_of, outputs
from ..graph.segments import Boundary
from ..graph.storage import is_view, view_root, with_views
from ..graph.values import bytes_of, is_symbolic, tensor_nodes, tensor_of, value_of
from ..ops.recompute import is_recomputable
from ..ops.rounding import is_sensitive, ties_of
from ..plan import SegmentPlan
from .ownership import Halves


class SplitGraph:
    """`saved` is what forward hands over, and a value's slot is its position there."""

    def __init__(
        self, halves: Halves, num_saved: int, boundary: Boundary, *, is_compiled: bool
    ) -> None:
        self.forward, self.backward = halves
        self.boundary, self.is_compiled = boundary, is_compiled
        self.num_outputs = len(outputs(self.forward.graph)) - num_saved
        self.mutated = mutated_inputs(self.forward.graph)
        self.rerun_outputs: list[Node] = []  # Those that every plan can recompute.
        self.remarks: list[tuple[Node, str]] = []  # What strategies tell of their plans.
        self.reindex()
        recomputed = {*self.twins.values()} - {*self.offered}

        def is_accepted(score: Node, statistics: list[Node]) -> bool:
            """Where backward recomputes scores beside saved statistics, it may go no further."""
            return score in recomputed and not self.offered.keys().isdisjoint(statistics)

        self.ties = ties_of(self.forward.graph, {*self.forward.graph.nodes}, is_accepted)

    def reindex(self) -> None:
        """After forward or backward has changed."""
        results, backward = outputs(self.forward.graph), self.backward.graph
        self.results, self.saved = results[: self.num_outputs], results[self.num_outputs :]
        self.names: Sequence[str] = [node.name for node in self.saved]  # As plans know them.
        # Backward takes the sizes first.
        slots = sorted(range(len(self.saved)), key=lambda i: not is_symbolic(self.saved[i]))
        self.received = dict(zip(slots, inputs_of(backward), strict=False))
        self.positions = {slot: position for position, slot in enumerate(slots)}
        self._returned = {view_root(node) for node in self.results if isinstance(node, Node)}
        # From a value of forward to the slot at which a recomputed operator may read it.
        self.offered = {n: i for i, n in enumerate(self.saved) if self._may_be_reread(i)}
        # From a node of backward to the node of forward that has the same value.
        self.twins = {self.received[slot]: node for node, slot in self.offered.items()}
        copied = {n.args[0]: i for i, n in enumerate(self.saved) if PRIVATE_COPY in n.meta}
        self.offered |= {node: slot for node, slot in copied.items() if node.op == "placeholder"}
        known = {_key(node): node for node in self.forward.graph.nodes if is_recomputable(node)}
        for node in backward.nodes:
            is_alike = node.op != "placeholder" and self.twins.keys() >= {*node.all_input_nodes}
            if is_alike and (twin := known.get(_key(node, self.twins.__getitem__))) is not None:
                self.twins[node] = twin
        read = (n for node in filter(is_sensitive, backward.nodes) for n in node.all_input_nodes)
        sources = ancestors({*read} - {*gradient_nodes(backward)})
        # The slots from which backward makes a choice, and so needs forward's very values.
        self.as_in_forward = {slot for slot, node in self.received.items() if node in sources}

    def save_too(self, nodes: Sequence[Node]) -> None:
        """Each goes ahead of those of its kind, since the halves order the kinds differently."""
        graph = self.backward.graph
        sizes, tensors = ([n for n in nodes if is_symbolic(n) is flag] for flag in (True, False))
        count = sum(map(is_symbolic, self.saved))
        others = self.saved[: len(self.saved) - count]
        saved = (*tensors, *others, *sizes, *self.saved[len(others) :])
        self.forward.graph.output_node().args = ((*self.results, *saved),)
        existing = list(graph.nodes)
        for before, group in ((existing[0], sizes), (existing[count], tensors)):
            for node in group:
                with graph.inserting_before(before):
                    graph.placeholder(f"{node.name}_anchor").meta = node.meta | {ANCHOR: True}
                if node.op != "placeholder":
                    node.meta.setdefault(WHY_SAVED, "backward may recompute values from it")
        self.backward.recompile()
        self.reindex()

    def dropped_by(self, plan: SegmentPlan) -> frozenset[int]:
        return frozenset(slot for slot, name in enumerate(self.names) if name in plan.recomputed)

    def is_callers(self, node: Node) -> bool:
        return view_root(node).op == "placeholder" or view_root(node) in self._returned

    def owned(self) -> set[int]:
        """The slots of the tensors that nothing else holds, so that backward can free them."""
        roots = Counter(map(view_root, self.saved))
        tensors = ((i, node) for i, node in enumerate(self.saved) if tensor_of(node) is not None)
        return {i for i, n in tensors if roots[view_root(n)] == 1 and not self.is_callers(n)}

    def needed(self) -> list[Node]:
        """The values of forward that backward's own steps read."""
        own = (node for node in self.backward.graph.nodes if node not in self.twins)
        return [self.twins[n] for node in own for n in node.all_input_nodes if n in self.twins]

    def droppable(self) -> list[Node]:
        """Masks and indices are small, and the user's checkpoint policy stands."""
        kept = {PRIVATE_COPY, "ac_graph_id", "saved_tensor_with_no_vc_check"}
        own = (n for slot, n in enumerate(self.saved) if self.offered.get(n) == slot)
        floats = (n for n in tensor_nodes(own) if value_of(n).is_floating_point() and bytes_of(n))
        free = (n for n in floats if not self.is_callers(n) and kept.isdisjoint(n.meta))
        return [node for node in free if self.offered[node] not in self.as_in_forward]

    def _may_be_reread(self, slot: int) -> bool:
        """The caller may write to its own memory, unless backward reads all of that anyway."""
        node, received = self.saved[slot], self.received[slot]
        if tensor_of(node) is None or not self.is_callers(node) or ANCHOR in received.meta:
            return True
        read = (v for v in with_views(received) if not all(map(is_view, data_users(v))))
        most = max(map(bytes_of, tensor_nodes(read)), default=-1)
        return view_root(node) not in self.mutated and bytes_of(node) <= most


def _key(node: Node, rename: Callable[[Node], Node] = lambda node: node) -> tuple[Any, str]:
    return node.target, repr(map_arg((node.args, node.kwargs), rename))
