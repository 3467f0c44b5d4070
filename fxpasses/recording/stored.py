"""Reports kept beside Inductor's cache, since no pass runs when that cache is hit."""

import hashlib
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from .. import _torch
from ..errors import FxPassesError
from ..graph.listing import listing
from ..graph.nodes import example_sizes, graph_modules, tensor_of, value_of
from ..graph.source import module_of, source_of
from ..report import GraphReport, json_format
from ..report.files import write_atomically

log = logging.getLogger("fxpasses")


class StoredReport:
    """The place of one graph's report.

    Its key is finer than AOTAutograd's: it covers source lines and example sizes too. When they
    change, the caller traces again for the report alone, and the compiled code is still reused.
    """

    def __init__(self, graph_module: GraphModule, settings: Mapping[str, Any], *extra: Any) -> None:
        with _torch.inductor_config.patch(dict(settings)):
            inductor = _torch.inductor_config.save_config_portable()
        facts = (
            *extra,
            torch.__version__,
            torch.is_grad_enabled(),
            torch.are_deterministic_algorithms_enabled(),
            inductor,
            _torch.functorch_config.save_config_portable(),
            listing(graph_module),
            list(_node_facts(graph_module)),
        )
        name = hashlib.sha256(repr(facts).encode()).hexdigest()
        self._path = Path(_torch.cache_dir()) / "fxpasses" / f"{name}.json"

    def load(self) -> GraphReport | None:
        try:
            return next(iter(json_format.loads(self._path.read_bytes())), None)
        except (OSError, FxPassesError) as error:
            log.debug("no stored report: %s", error)
            return None

    def store(self, record: GraphReport) -> None:
        content = json_format.dumps([record]).encode()
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._path, lambda file: file.write(content))
        except (OSError, FxPassesError) as error:
            log.debug("the report was not stored: %s", error)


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
