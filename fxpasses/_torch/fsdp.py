"""What FSDP2 does with the unsharded parameters that graphs read."""

import sys
from typing import NamedTuple

from .symbols import load


class Group(NamedTuple):
    """Parameters that are gathered together, and whose gradients are reduced together."""

    identity: int
    gathered_bytes: int  # What they take while they are unsharded.
    reduced_bytes: int  # Of the gradients, in the type in which they are reduced.
    new_shard_bytes: int  # Of the shards of those gradients that do not exist yet.
    reduces: bool  # If not, the unsharded gradients stay for the next micro-batch.


def groups() -> dict[int, Group]:
    """By the id of each unsharded parameter."""
    if "torch.distributed.fsdp" not in sys.modules:
        return {}
    found: dict[int, Group] = {}
    for state in [ref() for ref in load("composable_states").values()]:
        own = vars(state) if state else {}
        # Before torch 2.12 a module has one group.
        for group in filter(None, own.get("_fsdp_param_groups") or [own.get("_fsdp_param_group")]):
            pairs = [(vars(p).get("_unsharded_param"), p.sharded_param) for p in group.fsdp_params]
            pairs = [(whole, shard) for whole, shard in pairs if whole is not None]
            trained = [(whole, shard) for whole, shard in pairs if shard.requires_grad]
            facts = Group(
                id(group),
                sum(whole.nbytes for whole, _ in pairs),
                sum(w.numel() * (group._reduce_dtype or w.dtype).itemsize for w, _ in trained),
                sum(shard._local_tensor.nbytes for _, shard in trained if shard.grad is None),
                group.reduce_grads,
            )
            found |= {id(whole): facts for whole, _ in pairs}
    return found
