"""What is kept beside Inductor's cache, since no joint pass runs when that cache is hit."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.fx import GraphModule

from .. import _torch
from ..errors import FxPassesError
from ..files import write_atomically
from ..graph.describe import listing, module_of, source_of
from ..graph.nodes import graph_modules
from ..graph.values import example_sizes, tensor_of, value_of

T = TypeVar("T")

log = logging.getLogger("fxpasses")


class MetadataCache:
    """The place of one fact about one graph.

    Its key is finer than AOTAutograd's: it covers source lines and example sizes too. When they
    change, the caller traces again for the fact alone, and the compiled code is still reused.
    """

    def __init__(self, graph_module: GraphModule, settings: Mapping[str, Any], *extra: Any) -> None:
        with _torch.inductor_config.patch(dict(settings)):
            inductor = _torch.inductor_config.save_config_portable()
        cuda = torch.backends.cuda
        facts = (
            *extra,
            torch.__version__,
            torch.is_grad_enabled(),
            torch.are_deterministic_algorithms_enabled(),
            (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()),
            inductor,
            _torch.functorch_config.save_config_portable(),
            listing(graph_module),
            list(_node_facts(graph_module)),
        )
        name = hashlib.sha256(repr(facts).encode()).hexdigest()
        self._path = Path(_torch.cache_dir()) / "fxpasses" / f"{name}.json"

    def load(self, parse: Callable[[bytes], T]) -> T | None:
        try:
            return parse(self._path.read_bytes())
        except (OSError, ValueError, FxPassesError) as error:
            log.debug("nothing is stored: %s", error)
            return None

    def store(self, content: str) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._path, lambda file: file.write(content.encode()))
        except (OSError, FxPassesError) as error:
            log.debug("nothing was stored: %s", error)


def _node_facts(graph_module: GraphModule) -> Iterable[Sequence[Any]]:
    for module in graph_modules(graph_module):
        for node in module.graph.nodes:
            yield source_of(node), module_of(node)
            tensor = tensor_of(node)
            if node.op == "placeholder" and tensor is not None:
                yield example_sizes((*tensor.shape, *tensor.stride()))
                yield tensor.requires_grad, tensor.device
            elif isinstance(value_of(node), torch.SymInt):
                yield example_sizes([value_of(node)])
