"""The form in which a tensor passes from one segment to the next."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from .builder import Builder
from .nodes import example_sizes
from .strides import CHANNELS_LAST, inverse_order, is_dense_in, memory_order


@dataclass
class Handoff:
    """It travels contiguous, since a decomposition may stray from the strides that Dynamo saw."""

    example: torch.Tensor
    is_image: bool  # Inductor has it channels-last on both sides, whatever Dynamo saw.

    def __post_init__(self) -> None:
        sizes, strides = example_sizes(self.example.shape), example_sizes(self.example.stride())
        dims = range(self.example.ndim)
        self._expanded = [dim for dim in dims if strides[dim] == 0 and sizes[dim] > 1]
        is_contiguous = is_dense_in(self.example, dims)
        self._is_relaid = self.is_image and is_contiguous and len(dims) == len(CHANNELS_LAST)
        order = dims if is_contiguous else memory_order(self.example)
        self._order = list(CHANNELS_LAST if self._is_relaid else order)
        self._is_permuted = self._order != list(dims)

    @property
    def is_as_traced(self) -> bool:
        return not self._is_permuted and is_dense_in(self.example, self._order)

    @property
    def shape(self) -> list[Any]:
        return [1 if dim in self._expanded else self.example.size(dim) for dim in self._order]

    def send(self, build: Builder, node: Node) -> Node:
        for dim in self._expanded:
            node = build.call("narrow", node, dim, 0, 1)
        if self._is_permuted:
            node = build.call("permute", node, self._order)
        return build.call("contiguous", node)

    def receive(self, build: Builder, node: Node, *, shows_strides: bool) -> Node:
        if self._is_permuted:
            node = build.call("permute", node, inverse_order(self._order))
        if self._expanded:
            node = build.call("expand", node, build.from_inputs(self.example.shape))
        return build.call("contiguous", node) if self._is_relaid and shows_strides else node
