"""A dispatch mode that `torch.compile` neither stops for nor recompiles under."""

from typing import Any

from .. import _torch


class EagerMode(_torch.TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(_torch.is_wrapper_subclass, types)) and isinstance(op, _torch.OpOverload):
            # Let a wrapper such as DTensor unwrap itself. Its inner calls come back here.
            return NotImplemented
        return self.call(op, args, kwargs or {})

    def call(self, op: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError
