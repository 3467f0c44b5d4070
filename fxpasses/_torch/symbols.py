"""The release of torch, which is refused if it is too old, and its private symbols by name.

Those load on first use, so importing fxpasses imports neither Dynamo nor Inductor, both of which
patch torch as they load.
"""

import functools
import importlib
import re
from typing import Any

import torch

from ..errors import FxPassesError

OLDEST_TORCH = (2, 11)

TORCH = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))

if TORCH < OLDEST_TORCH:
    raise FxPassesError(
        f"fxpasses needs torch {OLDEST_TORCH[0]}.{OLDEST_TORCH[1]} or newer, "
        f"and found {torch.__version__}"
    )

SYMBOLS = {
    "SCHEMA_VERSION": "torch._export.serde.schema:SCHEMA_VERSION",
    "BoxedBool": "torch._inductor.utils:BoxedBool",
    "BundledCode": "torch._functorch._aot_autograd.aot_autograd_result:BundledOutputCodeLoadable",
    "BypassCache": "torch._functorch._aot_autograd.autograd_cache:BypassAOTAutogradCache",
    "CompileContext": "torch._guards:CompileContext",
    "CppKernel": "torch._inductor.codegen.cpp:CppKernel",
    "CustomPartitionerFn": "torch._inductor.custom_graph_pass:CustomPartitionerFn",
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    "GuardOnData": "torch.fx.experimental.symbolic_shapes:GuardOnDataDependentSymNode",
    "FrameAction": "torch._dynamo.types:FrameAction",
    "FrameExecStrategy": "torch._dynamo.types:FrameExecStrategy",
    "FunctionalTensorMode": "torch._subclasses.functional_tensor:FunctionalTensorMode",
    "GraphLowering": "torch._inductor.graph:GraphLowering",
    "HigherOrderOperator": "torch._ops:HigherOrderOperator",
    "InductorOptions": "torch:_TorchCompileInductorWrapper",
    "InstructionTranslator": "torch._dynamo.symbolic_convert:InstructionTranslator",
    "LazyGraphModule": "torch.fx._lazy_graph_module:_LazyGraphModule",
    "OpOverload": "torch._ops:OpOverload",
    "OpOverloadPacket": "torch._ops:OpOverloadPacket",
    "OptimizeContext": "torch._dynamo.eval_frame:OptimizeContext",
    "OutputCode": "torch._inductor.output_code:OutputCode",
    "PlainAOTOutput": "torch._functorch._aot_autograd.descriptors:PlainAOTOutput",
    "ShortenTraceback": "torch._dynamo.exc:ShortenTraceback",
    "SkipFrame": "torch._dynamo.exc:SkipFrame",
    "TensorifyState": "torch._dynamo.symbolic_convert:TensorifyState",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "TracingContext": "torch._guards:TracingContext",
    "active_modes": "torch.utils._python_dispatch:_get_current_dispatch_mode_stack",
    # Whether the running backward adds every gradient to `.grad`, as a plain `backward()` does.
    "backward_accumulates": "torch.autograd:_is_checkpoint_valid",
    "backward_id": "torch._C:_current_graph_task_id",
    "backward_retains_graph": "torch._C._autograd:_get_current_graph_task_keep_graph",
    "cache_dir": "torch._inductor.runtime.cache_dir_utils:cache_dir",
    "cache_entries": "torch._dynamo.eval_frame:_debug_get_cache_entry_list",
    "cleanup_recompute_tags": "torch._functorch.partitioners:cleanup_recompute_tags",
    "compile_fx": "torch._inductor.compile_fx:compile_fx",
    "compile_fx_inner": "torch._inductor.compile_fx:compile_fx_inner",
    "compile_lock": "torch._dynamo.convert_frame:compile_lock",
    "compiling_in": "torch._guards:compile_context",
    "composable_states": "torch.distributed._composable_state:_module_state_mapping",
    "compute_view_strides": "torch._subclasses.fake_impls:_compute_stride",
    "cse": "torch._functorch.compile_utils:fx_graph_cse",
    "decomposition_tables": "torch._decomp:global_decomposition_table",
    "dynamo_config": "torch._dynamo:config",
    "enable_python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
    "enter_autocast": "torch.amp.autocast_mode:_enter_autocast",
    "exit_autocast": "torch.amp.autocast_mode:_exit_autocast",
    "fake_tensors": "torch._subclasses.fake_tensor:",
    "functorch_config": "torch._functorch.config:",
    "get_decompositions": "torch._decomp:get_decompositions",
    "get_proxy_slot": "torch.fx.experimental.proxy_tensor:get_proxy_slot",
    "inductor_config": "torch._inductor.config:",
    "inductor_decompositions": "torch._inductor.decomposition:select_decomp_table",
    "inductor_globals": "torch._inductor.virtualized:V",
    "inductor_prims": "torch._inductor.inductor_prims:",
    "is_wrapper_subclass": "torch.utils._python_dispatch:is_traceable_wrapper_subclass_type",
    "list_mode_options": "torch._inductor:list_mode_options",
    "load_pt2": "torch.export.pt2_archive._package:load_pt2",
    "maybe_mark_dynamic": "torch._dynamo:maybe_mark_dynamic",
    "min_cut_partition": "functorch.compile:min_cut_rematerialization_partition",
    "partitioner_op_list": "torch._functorch.partitioners:get_default_op_list",
    "pgo": "torch._dynamo.pgo:",
    "pytree": "torch.utils._pytree:",
    "reparametrized": "torch.nn.utils.stateless:_reparametrize_module",
    "replaying_views": "torch.autograd:_force_original_view_tracking",
    "reset_code": "torch._C._dynamo.eval_frame:reset_code",
    "run_and_save_rng_state": "torch._prims.rng_prims:run_and_save_rng_state",
    "run_with_rng_state": "torch._prims.rng_prims:run_with_rng_state",
    "set_frame_strategy": "torch._C._dynamo.eval_frame:set_code_exec_strategy",
    "set_versions": "torch._C._autograd:_unsafe_set_version_counter",
    "sort_topologically": "torch._inductor.pattern_matcher:stable_topological_sort",
    "set_grad_enabled": "torch._C:_set_grad_enabled",
    "suggest_memory_format": "torch._prims_common:suggest_memory_format",
    "traced_codes": "torch._dynamo.convert_frame:input_codes",
    "tracing_in": "torch._guards:tracing",
    "triton_side_table": "torch._higher_order_ops.triton_kernel_wrap:kernel_side_table",
    "unimplemented": "torch._dynamo.exc:unimplemented",
    "unset_fake": "torch._subclasses.fake_tensor:unset_fake_temporarily",
    "view_to_reshape": "torch._inductor.fx_passes.post_grad:view_to_reshape",
    "without_autocast": "torch._C:_DisableAutocast",
    "without_innermost_mode": "torch.utils._python_dispatch:_pop_mode_temporarily",
}


@functools.cache
def load(name: str) -> Any:
    module, _, attribute = SYMBOLS[name].partition(":")
    try:
        value = importlib.import_module(module)
        return getattr(value, attribute) if attribute else value
    except (ImportError, AttributeError) as error:
        raise missing(SYMBOLS[name]) from error


def missing(what: str) -> FxPassesError:
    return FxPassesError(f"fxpasses needs {what}, which torch {torch.__version__} does not have")
