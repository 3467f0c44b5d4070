"""Stop saving tensors that backward reads only for their metadata."""

from collections.abc import Collection

import torch
from torch.fx import GraphModule, Node

from ..graph.builder import Builder, erase_unused
from ..graph.describe import operation_name
from ..graph.joint import gradient_nodes, is_gradient_formula
from ..graph.nodes import arguments, aten, data_users
from ..graph.storage import is_view, view_root, with_views
from ..graph.strides import CHANNELS_LAST
from ..graph.values import nbytes, tensor_nodes, tensor_of, value_of
from ..liveness.inductor.layout import runs_channels_last
from ..ops.marks import BUILTIN_MARKS, user_marks
from ..ops.registry import CONVOLUTION_KERNELS
from .infra import Pass, context_of


class PruneSavedInputs(Pass):
    """Replace each marked argument of a backward operator with uninitialised memory.

    The stand-in has the argument's size, strides, dtype and device. It depends on a gradient, so
    the partitioner cannot make it in forward and save it. `no_need_buffer` has the marks.

    It declines when the mark's condition does not hold, and when backward reads the tensor's
    values elsewhere, since a stand-in would then only add memory.
    """

    stage = "joint"

    def rewrite(self, graph_module: GraphModule) -> bool:
        context = context_of(graph_module)
        backward = gradient_nodes(graph_module.graph)
        if not backward and context.compiler is None and graph_module is context.root:
            reason = "a forward-only graph saves nothing that could be pruned; for the saving, "
            reason += 'train it through torch.compile(module, backend="fxpasses")'
            self.remark(None, reason, applied=False)
        # Neither a gradient nor a weight is kept alive by being saved.
        exempt = {*backward, *context.weights(graph_module)}
        unread = {node: self._unread_arguments(node, exempt) for node in backward}
        channels_last = context.compiler == "inductor" and runs_channels_last(graph_module)
        modified = False
        for node, names in unread.items():
            for name in names:
                saved = arguments(node)[name]
                reader = _value_reader(saved, unread)
                if reader is not None:
                    reason = f"`{name}` stays, as {operation_name(reader)} needs its values"
                    self.remark(node, reason, applied=False, about=view_root(saved))
                    continue
                reason = f"{operation_name(node)} reads only the metadata of `{name}`"
                self.remark(node, reason, about=view_root(saved))
                anchor = _anchor(node, backward)
                _replace(node, name, _stand_in(saved, Builder(node), anchor, channels_last))
                erase_unused(saved)
                modified = True
        return modified

    def _unread_arguments(self, node: Node, exempt: Collection[Node]) -> list[str]:
        """The names of the arguments that come from forward and that `node` does not read."""
        marks = [mark for mark in (*BUILTIN_MARKS, *user_marks) if mark.op is node.target]
        if not marks:
            return []
        given = arguments(node)
        values = torch.fx.map_arg(given, value_of)
        saved = [m for m in marks if tensor_of(given[m.argument]) is not None]
        saved = [m for m in saved if view_root(given[m.argument]) not in exempt]
        unread = list(dict.fromkeys(mark.argument for mark in saved if mark.holds(values)))
        for mark in saved:
            if mark.argument not in unread:
                reason = f"{operation_name(node)} needs `{mark.argument}` for a wanted gradient"
                self.remark(node, reason, applied=False, about=view_root(given[mark.argument]))
        return unread


def _anchor(node: Node, backward: Collection[Node]) -> Node:
    """A tensor that exists only once backward has reached `node`."""
    tensors = tensor_nodes(node.all_input_nodes)
    # Without tangents to follow, the first operand of a backward operator is its gradient.
    return next((n for n in tensors if n in backward), tensors[0])


def _value_reader(saved: Node, unread: dict[Node, list[str]]) -> Node | None:
    """A node of backward that reads the values of `saved` or of a view of it."""
    for node in with_views(saved):
        for user in (user for user in data_users(node) if not is_view(user)):
            if user in unread and not _is_only_marked(node, user, unread[user]):
                return user
            if user not in unread and is_gradient_formula(user) and not _shrinks(node, user):
                return user
    return None


def _shrinks(node: Node, user: Node) -> bool:
    """Whether forward could save the result of `user` for less, as it can a comparison's."""
    source, result = tensor_of(node), tensor_of(user)
    return source is not None and result is not None and nbytes(result) < nbytes(source)


def _is_only_marked(node: Node, user: Node, names: list[str]) -> bool:
    others: list[Node] = []
    torch.fx.map_arg([v for k, v in arguments(user).items() if k not in names], others.append)
    return node not in others


def _stand_in(saved: Node, build: Builder, anchor: Node, channels_last: bool) -> Node:
    value = value_of(saved)
    if channels_last and value.ndim == 4 and build.before in CONVOLUTION_KERNELS:
        # Inductor's layout does not show in the example strides, and a mismatch costs a copy.
        return build.empty_like(saved, CHANNELS_LAST, anchor)
    layout = build.size(saved), build.stride(saved)
    like = {"dtype": value.dtype, "device": value.device}
    return build.call(aten.new_empty_strided.default, anchor, *layout, **like)


def _replace(node: Node, name: str, replacement: Node) -> None:
    if name in node.kwargs:
        node.update_kwarg(name, replacement)
    else:
        node.update_arg(list(arguments(node)).index(name), replacement)
