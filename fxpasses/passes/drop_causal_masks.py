"""Tell attention that it is causal, in place of a mask that says so."""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from .. import config
from ..graph.builder import computed_on_host, erase_unused
from ..graph.nodes import ancestors, calls_of, torch_name
from ..graph.storage import storages_of
from ..graph.values import tensor_of, tensors_in, value_of
from ..ops.effects import written_storages
from .infra import Pass, context_of

ATTENTION = torch.nn.functional.scaled_dot_product_attention
PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
# With Python's operators, all that a mask may be made of. None is random.
EXACT = {
    *("arange", "ones", "zeros", "full", "new_ones", "tril", "triu", "cumsum", "diff", "to"),
    *("bool", "expand", "unsqueeze", "view", "reshape", "contiguous", "logical_and", "logical_not"),
}


class DropCausalMasks(Pass):
    """Under a budget, pass `is_causal=True` to attention whose mask is the lower triangle.

    1. The mask is boolean, and is made from constants alone. Hugging Face's models make such a
       mask whenever they are compiled, since they cannot look at their positions then.
    2. It is worked out once, while compiling, and compared with the triangle.

    The kernel then skips half of its work, and no mask is held. It leaves a mask that depends on
    an input or a symbolic size, and attention with dropout, whose random numbers could change.
    """

    def rewrite(self, graph_module: GraphModule) -> bool:
        context = context_of(graph_module)
        if not context.policy.drops_causal_masks:
            return False
        verdicts: dict[Node, bool] = {}
        changed = False
        for node in calls_of(graph_module.graph, ATTENTION):
            call: dict[str, Any] = dict(zip(PARAMETERS, node.args, strict=False)) | node.kwargs
            mask = call.get("attn_mask")
            if not isinstance(mask, Node) or call.get("is_causal"):
                continue
            if mask not in verdicts:
                verdicts[mask] = _is_constant(mask) and _is_triangle(mask)
            lengths = [value_of(call[name]).size(-2) for name in ("query", "key")]
            is_whole = all(isinstance(n, int) and n == value_of(mask).size(-1) for n in lengths)
            if verdicts[mask] and is_whole and call.get("dropout_p"):
                self.remark(node, "another kernel might draw another dropout", applied=False)
            elif verdicts[mask] and is_whole:
                node.args, node.kwargs = (), call | {"attn_mask": None, "is_causal": True}
                self.remark(node, "its mask is the causal one, so none is made")
                changed = context.changed_gradients = True
        erase_unused(*(mask for mask, is_causal in verdicts.items() if is_causal))
        return changed


def _is_constant(mask: Node) -> bool:
    value, steps = tensor_of(mask), ancestors([mask])
    if value is None or value.dtype != torch.bool or value.ndim < 2:
        return False
    others = (node.target for node in steps if torch_name(node) not in EXACT)
    counts = (tensor.numel() for tensor in tensors_in(steps))
    if any(getattr(target, "__module__", "") != "_operator" for target in others):
        return False
    if not all(isinstance(count, int) and count <= config.MOST_MASK_ELEMENTS for count in counts):
        return False
    return written_storages(mask.graph.nodes).isdisjoint(storages_of(steps))


def _is_triangle(mask: Node) -> bool:
    found = computed_on_host(mask)
    positions = torch.arange(found.size(-1), device="cpu")
    is_square = found.size(-2) == found.size(-1)
    return is_square and torch.equal(found, (positions[:, None] >= positions).expand_as(found))
