"""Save masks, signs and indices in as few bits as hold them."""

from collections.abc import Sequence

from torch.fx import GraphModule, Node

from ... import _torch
from ...graph.builder import Builder, reroute
from ...graph.listing import dtype_name
from ...graph.meta import PACKED, WHY_SAVED
from ...graph.nodes import CASTS, data_users, nbytes, outputs, torch_name, value_of
from ...graph.storage import view_root
from ...graph.strides import CHANNELS_LAST, memory_order
from ...memory.device import constants_for
from ...memory.layout import channels_last_nodes
from ...memory.live_bytes import estimate
from ...memory.packing import Encoding, encoding_of
from ...memory.step import split_step
from ...pipeline import SplitContext, SplitPass
from .codec import pack, unpack
from .ordering import hoist_work_for_backward, move_before_last_matmul


class PackSavedTensors(SplitPass):
    """Pack what forward saves into 32-bit words, and unpack it where backward reads it.

    1. A boolean takes one bit: the masks of ReLU, ReLU6, leaky ReLU, clamp and dropout.
    2. A sign, which is all that `abs` needs, takes two.
    3. An index takes 2, 4, 8, 16 or 32, by the length that it points into.

    The tensor is cut into rows along its innermost dimensions, and a word holds one column of
    neighbouring rows. Both directions then vectorise, and fuse with the kernels around them.

    It leaves tensors under 4 KiB. It declines for one that is also an output, for one whose
    size depends on data, and when the peak would rise.
    """

    def applies(self, graph_module: GraphModule, context: SplitContext) -> bool:
        return graph_module is context.root and context.backward is not None

    def run(self, graph_module: GraphModule, context: SplitContext) -> bool:
        backward, num_outputs = context.backward, context.num_forward_outputs
        assert backward is not None and num_outputs is not None
        saved = outputs(graph_module.graph)[num_outputs:]
        if not any(isinstance(node, Node) and encoding_of(view_root(node)) for node in saved):
            return False
        halves, remarks_so_far = (graph_module, backward), len(context.remarks)
        copy = _torch.graphs.copy_graph_module
        unpacked = copy(graph_module), copy(backward)
        if not self._pack(graph_module, backward, context):
            return False
        steps = (split_step(*pair, num_outputs, context.boundary) for pair in (unpacked, halves))
        before, after = map(estimate, steps)
        if after.exceeds(before):
            graph_module.graph, backward.graph = (half.graph for half in unpacked)
            del context.remarks[remarks_so_far:]
            self.remark(None, "packing would raise the peak", applied=False)
        return not after.exceeds(before)

    def _pack(
        self, graph_module: GraphModule, backward: GraphModule, context: SplitContext
    ) -> bool:
        results = outputs(graph_module.graph)
        returned = {
            view_root(n) for n in results[: context.num_forward_outputs] if isinstance(n, Node)
        }
        received = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
        may_change_layout = context.compiler == "inductor" and not _reads_strides(backward)
        images = channels_last_nodes(graph_module) if may_change_layout else set()
        position = {node: i for i, node in enumerate(backward.graph.nodes)}
        packed: dict[Node, Node] = {}
        for node in results[context.num_forward_outputs :]:
            root = view_root(node)
            encoding = encoding_of(root)
            placeholder = received.get(node.name)
            if encoding is None or placeholder is None or not placeholder.users:
                continue
            if root in returned:
                self.remark(root, "it is an output too, so it stays alive", applied=False)
                continue
            build = Builder(min(placeholder.users, key=lambda n: position.get(n, -1)), placeholder)
            shape = value_of(node).shape
            size = (
                None if any(map(_torch.sizes.depends_on_data, shape)) else build.from_inputs(shape)
            )
            if size is None or nbytes(value_of(node)) > nbytes(value_of(root)):
                self.remark(root, "its size depends on data, or it is expanded", applied=False)
                continue
            order = CHANNELS_LAST if node in images else memory_order(value_of(node))
            packed[node] = _pack_in_forward(node, encoding, order)
            node.meta = node.meta | {PACKED: (encoding, order)}
            readers = list(placeholder.users)
            # The partitioner gave this node and its twin in forward one `meta`.
            placeholder.meta = placeholder.meta | {"val": value_of(packed[node])}
            placeholder.meta.pop("tensor_meta", None)
            # AOTAutograd pairs the two halves by name when it inlines saved-tensor hooks.
            packed[node].name = placeholder.name = placeholder.target = f"{node.name}_packed"
            reroute(readers, placeholder, unpack(build, size, placeholder, node, encoding, order))
            kind = dtype_name(value_of(node).dtype)
            self.remark(root, f"saved in {encoding.bits} bit(s) an element instead of as {kind}")
        if packed:
            graph_module.graph.output_node().args = (tuple(packed.get(n, n) for n in results),)
            hoist_work_for_backward(graph_module.graph, context.num_forward_outputs)
            backward.graph.lint()
            backward.recompile()
        return bool(packed)


def _pack_in_forward(node: Node, encoding: Encoding, order: Sequence[int]) -> Node:
    readers = [user for user in data_users(node) if user.op != "output"]
    is_random, source = _is_random_mask(node), node
    if is_random and not constants_for(value_of(node).device).packs_masks_as_drawn:
        source = Builder(node.next, origin=node).with_fixed_strides(node)
    packed = pack(source, encoding, order)
    kind = dtype_name(value_of(node).dtype)
    packed.meta[WHY_SAVED] = f"{kind} values, packed into {encoding.bits} bit(s) each"
    if readers and is_random and source is node:
        # The random numbers then die before the tensor that they mask is written.
        build = Builder(packed.next, origin=node)
        reroute(readers, node, unpack(build, build.size(node), packed, node, encoding, order))
        move_before_last_matmul(packed, node)
    return packed


def _reads_strides(backward: GraphModule) -> bool:
    return any("as_strided" in (torch_name(node) or "") for node in backward.graph.nodes)


def _is_random_mask(node: Node) -> bool:
    """In half precision the numbers are cast before they are compared."""
    sources = (n.all_input_nodes[0] if n.target in CASTS else n for n in node.all_input_nodes)
    return any("inductor_random" in str(source.target) for source in sources)
