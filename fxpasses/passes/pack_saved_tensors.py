"""Save masks, signs and indices in as few bits as hold them."""

from collections.abc import Sequence

from torch.fx import GraphModule, Node

from .. import _torch
from ..config import constants_for
from ..graph.builder import Builder, reroute
from ..graph.describe import dtype_name
from ..graph.meta import PACKED, WHY_SAVED
from ..graph.nodes import data_users, inputs_of, outputs, torch_name
from ..graph.storage import view_root
from ..graph.strides import CHANNELS_LAST, memory_order
from ..graph.values import bytes_of, tensor_nodes, value_of
from ..liveness.estimate import estimate
from ..liveness.inductor.layout import channels_last_nodes
from ..ops.costs import Encoding, encoding_of
from ..ops.registry import CASTS, DRAWN_FROM_SEED
from ..transforms.pack import hoist_work_for_backward, move_before_last_matmul, pack, unpack
from .infra import Context, Pass, context_of


class PackSavedTensors(Pass):
    """Pack what forward saves into 32-bit words, and unpack it where backward reads it.

    1. A boolean takes one bit: the masks of ReLU, ReLU6, leaky ReLU, clamp and dropout.
    2. A sign, which is all that `abs` needs, takes two.
    3. An index takes 2, 4, 8, 16 or 32, by the length that it points into.

    The tensor is cut into rows along its innermost dimensions, and a word holds one column of
    neighbouring rows. Both directions then vectorise, and fuse with the kernels around them.

    It leaves tensors under 4 KiB. It declines for one that is also an output, for one whose
    size depends on data, and when the peak would rise.
    """

    stage = "split"

    def rewrite(self, graph_module: GraphModule) -> bool:
        context = context_of(graph_module)
        if (backward := context.backward) is None:
            return False
        saved = tensor_nodes(outputs(graph_module.graph)[context.num_forward_outputs :])
        if not any(encoding_of(view_root(node)) for node in saved):
            return False
        halves, remarks_so_far = (graph_module, backward), len(context.remarks)
        copy = _torch.graphs.copy_graph_module
        unpacked = copy(graph_module), copy(backward)
        if not self._pack(graph_module, backward, context):
            return False
        before, after = (estimate(context.pair(*each)) for each in (unpacked, halves))
        if after.exceeds(before):
            graph_module.graph, backward.graph = (half.graph for half in unpacked)
            del context.remarks[remarks_so_far:]
            self.remark(None, "packing would raise the peak", applied=False)
        return not after.exceeds(before)

    def _pack(self, graph_module: GraphModule, backward: GraphModule, context: Context) -> bool:
        results = outputs(graph_module.graph)
        returned = set(map(view_root, tensor_nodes(results[: context.num_forward_outputs])))
        received = {node.name: node for node in inputs_of(backward.graph)}
        reads_strides = any("as_strided" in (torch_name(n) or "") for n in backward.graph.nodes)
        may_change_layout = context.compiler == "inductor" and not reads_strides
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
            is_from_data = any(map(_torch.sizes.depends_on_data, shape))
            size = None if is_from_data else build.from_inputs(shape)
            if size is None or bytes_of(node) > bytes_of(root):
                self.remark(root, "its size depends on data, or it is expanded", applied=False)
                continue
            order = CHANNELS_LAST if node in images else memory_order(value_of(node))
            node.meta = node.meta | {PACKED: (encoding, order)}
            packed[node] = _pack_in_forward(node, encoding, order)
            readers = list(placeholder.users)
            # The partitioner gave this node and its twin in forward one `meta`.
            placeholder.meta = placeholder.meta | {"val": value_of(packed[node])}
            placeholder.meta.pop("tensor_meta", None)
            # AOTAutograd pairs the two halves by name when it inlines saved-tensor hooks.
            packed[node].name = placeholder.name = placeholder.target = f"{node.name}_packed"
            reroute(readers, placeholder, unpack(build, size, placeholder, node))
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
        reroute(readers, node, unpack(build, build.size(node), packed, node))
        move_before_last_matmul(packed, node)
    return packed


def _is_random_mask(node: Node) -> bool:
    """In half precision the numbers are cast before they are compared."""
    sources = (n.all_input_nodes[0] if n in CASTS else n for n in node.all_input_nodes)
    return any(source in DRAWN_FROM_SEED for source in sources)
