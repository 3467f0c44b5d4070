"""Hide from autograd that a matmul's reshaped result is a view."""

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from .. import _torch
from ..graph.builder import Builder, evaluate
from ..graph.nodes import aten, attribute, data_users, torch_name
from ..graph.strides import ViewCall, as_view_call
from ..graph.values import tensor_of, value_of
from ..ops.registry import MATMUL_KERNELS
from .infra import Context, Pass, context_of


class UnsafeView(Pass):
    """Turn the view of a fresh matmul result into `_unsafe_view`.

    An in-place operator on a view costs `CopySlices` and `AsStridedBackward` in eager autograd.

    1. `view` or `reshape` of `mm`, `addmm`, `bmm` or `baddbmm`, and of such a view in turn,
       becomes `_unsafe_view`.
    2. A `linear` with a bias on three or more dimensions becomes a 2-D `linear` and
       `_unsafe_view`. Without a bias PyTorch does that itself.

    It declines when anything else reads the temporary, since `_unsafe_view` shares no version
    counter and autograd would miss a write. It also declines ahead of a compiler, where
    AOTAutograd removes in-place operators and Inductor protects only `view` from layout changes.
    """

    def rewrite(self, graph_module: GraphModule) -> bool:
        context = context_of(graph_module)
        fresh: set[Node] = set()
        modified = False
        for node in list(graph_module.graph.nodes):
            view = as_view_call(node, also=("reshape",))
            is_dense = value_of(node) is None or tensor_of(node) is not None
            if node in MATMUL_KERNELS and "out" not in node.kwargs and is_dense:
                fresh.add(node)
            elif view is not None and view.base in fresh:
                if self._may_rewrite(node, view.base, context):
                    _retarget(view)
                    self.remark(node, f"the view of {view.base.name} is now _unsafe_view")
                    fresh.add(node)
                    modified = True
            elif _hides_a_view(node, graph_module) and self._may_rewrite(node, None, context):
                self.remark(node, "linear now runs in 2-D and ends in _unsafe_view")
                fresh.add(_flatten_linear(node, graph_module))
                modified = True
        return modified

    def _may_rewrite(self, node: Node, temporary: Node | None, context: Context) -> bool:
        others = [u.name for u in data_users(temporary) if u is not node] if temporary else []
        if context.compiler is not None:
            reason = "nothing to gain: a compiled graph has no in-place operators"
        elif temporary is not None and others:
            reason = f"{temporary.name} is shared with {', '.join(others)}"
        else:
            return True
        self.remark(node, reason, applied=False)
        return False


def _retarget(view: ViewCall) -> None:
    node = view.node
    node.op, node.target = "call_function", aten._unsafe_view.default
    shape = view.shape if view.like is None else _shape_of(view.like, Builder(node))
    node.args, node.kwargs = (view.base, shape), {}


def _shape_of(node: Node, build: Builder) -> Any:
    return build.size(node) if "val" in node.meta else build.call(getattr, node, "shape")


def _linear_operands(node: Node, graph_module: GraphModule) -> tuple[Any, Any, Any]:
    """A linear call's input, and the example values of its weight and bias; else Nones."""
    given = dict(zip(("input", "weight", "bias"), node.args, strict=False)) | dict(node.kwargs)
    if node.op == "call_module":
        module = graph_module.get_submodule(str(node.target))
        # A hook would see the flattened input.
        if type(module) is not torch.nn.Linear or _torch.state.has_hooks(module):
            return None, None, None
        return given["input"], module.weight, module.bias
    if torch_name(node) != "linear" or "out" in given:
        return None, None, None

    def known(operand: Any) -> Any:
        is_attribute = isinstance(operand, Node) and operand.op == "get_attr"
        return attribute(graph_module, operand.target) if is_attribute else value_of(operand)

    return given["input"], known(given["weight"]), known(given.get("bias"))


def _hides_a_view(node: Node, graph_module: GraphModule) -> bool:
    source, weight, bias = _linear_operands(node, graph_module)
    if weight is None or bias is None or (weight.ndim, bias.ndim) != (2, 1):
        return False
    if value_of(source) is None:
        return weight.shape[1] != 0  # The rank is unknown, and the rewrite holds for any.
    tensor = tensor_of(source)
    return tensor is not None and tensor.ndim > 2


def _flatten_linear(node: Node, graph_module: GraphModule) -> Node:
    source, weight, _ = _linear_operands(node, graph_module)
    build = Builder(node)
    leading: Any
    shape: Any
    if "val" in source.meta:
        rows = build.call(aten.flatten.using_ints, source, 0, -2)
        leading = build.size(source)[:-1]
    else:
        rows = build.call(torch.reshape, source, (-1, weight.shape[1]))
        leading = build.call(operator.getitem, _shape_of(source, build), slice(-1))
    with node.graph.inserting_before(node):
        product = node.graph.node_copy(node, lambda n: rows if n is source else n)
    product.meta.pop("tensor_meta", None)
    if "val" in source.meta:
        product.meta["val"] = evaluate(aten.flatten.using_ints, (value_of(node), 0, -2), {})
        shape = [*leading, build.size(product)[-1]]
    else:
        shape = build.call(operator.add, leading, (weight.shape[0],))
    # The old node becomes the view, so that its name still stands for the result.
    node.op, node.target = "call_function", aten._unsafe_view.default
    node.args, node.kwargs = (product, shape), {}
    return node
