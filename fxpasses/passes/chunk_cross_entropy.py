"""A head and whatever loss follows it, a tile of logits at a time."""

from torch.fx import GraphModule, Node

from .. import config
from ..graph.nodes import outputs
from ..ops.heads import Head, widens
from ..planning.tiles.price import TileChoice
from .infra import Context
from .tile_large_tensors import TileLargeTensors, heads_of


class ChunkCrossEntropy(TileLargeTensors):
    """Run a head and its loss in tiles, whatever the loss, and even if that costs a matmul.

    A head is a matmul with a wide result that no other matmul reads in forward. Its stretch is
    found and run as `TileLargeTensors` describes, along the rows or along the classes.

    It declines when the logits are needed whole, when they leave the graph without a loss, and when
    the peak would not fall.
    """

    _noun = "logits"

    def _seeds(self, graph_module: GraphModule, context: Context) -> list[Node]:
        heads = heads_of(graph_module, context)
        return [head.node for head in heads if self._has_loss(head, context)]

    def _objection(self, choice: TileChoice, context: Context) -> str | None:
        return None

    def _has_loss(self, head: Head, context: Context) -> bool:
        results = outputs(head.node.graph)[: context.num_forward_outputs]
        returned = next((node for node in head.wide if node in results), None)
        if returned is None or context.stock is None or not widens(head.node, config.BEYOND_AN_MLP):
            return bool(head.readers)
        if context.graph_break is not None:
            why = "a graph break here comes before their last use"
            why += "; remove it (TORCH_LOGS=graph_breaks tells its cause)"
        elif head.readers:
            why = "they are returned; have the compiled function return the loss alone"
        else:
            why = "they are returned without a loss; compute it inside the compiled function"
        self._stays_whole(head.node, why, returned, context.graph_break or "")
        return bool(head.readers)
