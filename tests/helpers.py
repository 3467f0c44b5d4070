import inspect
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._inductor.compile_fx import compile_fx

import fxpasses
from fxpasses import _torch
from fxpasses.config import constants_for

aten = torch.ops.aten


def leaves(*shapes, **options):
    return tuple(torch.randn(shape, requires_grad=True, **options) for shape in shapes)


def step(function, args, parameters=()):
    """The outputs, and the gradients of a fixed random weighting of them."""
    if isinstance(function, torch.nn.Module):
        parameters = [*parameters, *function.parameters()]
    wanted = [t for t in (*args, *parameters) if torch.is_tensor(t) and t.requires_grad]
    torch.manual_seed(1)
    outputs = torch.utils._pytree.tree_leaves(function(*args))
    torch.manual_seed(2)
    terms = [(o * torch.randn(o.shape)).sum().real for o in outputs if o.requires_grad]
    gradients = torch.autograd.grad(sum(terms), wanted, allow_unused=True) if terms else ()
    return [output.detach() for output in outputs], gradients


def assert_same_step(function, reference, args, tolerance=1e-4):
    actual, expected = step(function, args), step(reference, args)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def check_backend(function, args, compiler="eager", passes=None, reference=None, **options):
    """Assert that the compiled step is eager's, and return the report."""
    backend = fxpasses.Backend(passes, compiler)
    compiled = torch.compile(function, backend=backend, **options)
    assert_same_step(compiled, reference or function, args)
    assert backend.report.graphs
    return backend.report


def stock_backend(compiler):
    """Stock Inductor. With "eager" its graphs run as they are, and no code is generated."""

    def without_code(graph_module, inputs, options=None):
        patches = {**(options or {}), "fallback_random": True}
        with torch._functorch.config.patch(enable_autograd_cache=False):
            return compile_fx(graph_module, inputs, inner_compile=as_it_is, config_patches=patches)

    def as_it_is(half, inputs, **_):
        return _torch.inductor.as_output_code(half)

    return "inductor" if compiler == "inductor" else without_code


def held_bytes(function, args, parameters=()):
    """What autograd holds after forward, less the weights and the inputs."""
    if isinstance(function, torch.nn.Module):
        parameters = [*parameters, *function.parameters(), *function.buffers()]
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        function(*args)
    for tensor in filter(torch.is_tensor, (*args, *parameters)):
        storages.pop(tensor.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def remarks(report, pass_name, applied=True):
    return [r for r in report.remarks if (r.pass_name, r.applied) == (pass_name, applied)]


def count(program, target):
    return sum(node.target == target for node in program.graph.nodes)


def autograd_nodes(tensor):
    pending, names = [tensor.grad_fn], set()
    for node in pending:
        names.add(node.name().rpartition("::")[2])
        pending += [child for child, _ in node.next_functions if child is not None]
    return names


def line_of(code, text):
    """`file.py:12` for the first line of a function or class that holds `text`."""
    lines, start = inspect.getsourcelines(code)
    offset = next(i for i, line in enumerate(lines) if text in line)
    return f"{Path(inspect.getsourcefile(code)).name}:{start + offset}"


class Wrap(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def export(function, args, **options):
    module = function if isinstance(function, torch.nn.Module) else Wrap(function)
    return torch.export.export(module, args, **options)


def frozen(module, *trainable):
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(name in trainable)
    return module


def torchrun(script, *argv):
    """Two ranks on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", str(script), *argv]
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    result = subprocess.run(
        command, env=os.environ | loopback, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def tile_from(monkeypatch, device, nbytes):
    """Have tensors of a test's size tiled as large ones are, whose matmuls take all the time."""
    constants = constants_for(torch.device(device))
    monkeypatch.setattr(constants, "smallest_tiled_bytes", nbytes)
    monkeypatch.setattr(constants, "multiplications_per_launch", 0)
    monkeypatch.setattr(constants, "multiplications_per_byte", 0)
