"""A CPU that offloads as a GPU would, with each copy done as late as its events allow."""

import collections
import contextlib
import ctypes
import types

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from fxpasses import config
from fxpasses.runtime.offload import bus


class LateStreams(TorchFunctionMode):
    """It stands in for `torch.cuda`, and for both streams. An event is a count of copies."""

    def __init__(self):
        super().__init__()
        self.pending, self.done = collections.deque(), 0
        self.compute = types.SimpleNamespace(wait_event=self.finish)

    def install(self, monkeypatch, per_byte=1):
        monkeypatch.setattr(config.CPU, "multiplications_per_byte_offloaded", per_byte)
        monkeypatch.setattr(config, "LAUNCHES_OF_A_COPY", 0)
        monkeypatch.setattr(bus, "get_device_module", lambda device: self)
        monkeypatch.setattr(bus, "_copy_stream", lambda device: self)
        return self

    def current_stream(self, device):
        return self.compute

    def stream(self, stream):
        return self if stream is self else contextlib.nullcontext()

    def wait_stream(self, stream):
        """A CPU's kernels are done already."""

    def record_event(self):
        return self.done + len(self.pending)

    def __torch_function__(self, func, kinds, args=(), kwargs=None):
        if func is not torch.Tensor.copy_:
            return func(*args, **kwargs or {})
        target, source = (StorageWeakRef(each.untyped_storage()) for each in args)
        if all(target != read for _, read, _ in self.pending):
            ctypes.memset(args[0].data_ptr(), 0xFF, args[0].nbytes)  # Read too soon, it is NaN.
        addresses = args[0].data_ptr(), args[1].data_ptr(), args[0].nbytes
        self.pending.append((target, source, addresses))
        return args[0]

    def finish(self, event):
        while self.done < event:
            target, source, addresses = self.pending.popleft()
            self.done += 1
            assert not (target.expired() or source.expired()), "it was freed before its copy ended"
            ctypes.memmove(*addresses)
