"""Everything that is patched in torch. `docs/list_patches.py` makes the manual's list from this."""

from typing import NamedTuple


class Patch(NamedTuple):
    target: str
    """A module, and a name in it."""
    signature: str | None
    """The function's parameters in torch 2.11 to 2.16, as `patches.check_signature` reads them."""
    hook: str
    """Our function. It is called in the target's place, with the original before the arguments.

    If there is no signature, it is called once with a `Patches`, and makes the change itself.
    """
    reason: str


TRIGGERS = {
    "export": "torch._export.non_strict_utils",
    "capture": "torch._dynamo",
    "lowering": "torch._inductor.compile_fx",
}
"""Each group of patches is applied when this module has been imported in full."""

PATCHES = {
    "export": [
        Patch(
            "torch._export.non_strict_utils:_NonStrictTorchFunctionHandler._override",
            "self func args kwargs",
            "_capture.export:override",
            "See `bool(tensor)` in non-strict export. Wrapping `__torch_function__` would put our"
            " frame in torch's errors.",
        ),
        Patch(
            "torch._export.non_strict_utils:_NonStrictTorchFunctionHandler.__enter__",
            "self",
            "_capture.export:enter",
            "Replace `SymBool.__bool__` for the length of an export.",
        ),
        Patch(
            "torch._export.non_strict_utils:_NonStrictTorchFunctionHandler.__exit__",
            "self exc_type exc_val exc_tb",
            "_capture.export:leave",
            "Put it back.",
        ),
    ],
    "capture": [
        Patch(
            "torch.fx.node:_side_effectful_functions",
            None,
            "_ir.keep_alive:mark_side_effects",
            "Keep every overload of the assert ops through dead-code elimination.",
        ),
        Patch(
            "torch.fx.node:Node.is_impure",
            "self impure_random",
            "_ir.keep_alive:is_impure",
            "Keep a `cond` or a loop whose result is unused, if it holds a check.",
        ),
        Patch(
            "torch.fx.proxy:_COPY_META_FIELDS",
            None,
            "_ir.keep_alive:copy_statement_mark",
            "Keep the mark of a statement where a backend runs AOTAutograd itself.",
        ),
        Patch(
            "torch.library:register_vmap",
            None,
            "_ir.keep_alive:add_vmap_rules",
            "Give `_assert_async` a `vmap` rule, if it has none.",
        ),
        Patch(
            "torch._dynamo.symbolic_convert:InstructionTranslator.run",
            "self",
            "_capture.trace:run_frame",
            "Hold one trace's state, and trace again as stock does if it fails.",
        ),
        Patch(
            "torch._dynamo.symbolic_convert:InstructionTranslatorBase.dispatch_table",
            None,
            "_capture.branches:hook_opcodes",
            "See branches and scalar arithmetic, and refuse other opcodes in code that eager may "
            "skip.",
        ),
        Patch(
            "torch._dynamo.symbolic_convert:InstructionTranslatorBase.call_function",
            "self fn args kwargs",
            "_capture.calls:call_function",
            "See `.item()`, `torch._check` and the like.",
        ),
        Patch(
            "torch._dynamo.side_effects:SideEffects.check_allowed_side_effect",
            "self item",
            "_capture.skippable:before_mutation",
            "Refuse a change to an object in code that eager may skip.",
        ),
        Patch(
            "torch._dynamo.output_graph:OutputGraph.call_user_compiler",
            "self gm example_inputs",
            "_capture.failure_path:before_backend",
            "Copy the graph if a message may need its tensors.",
        ),
        Patch(
            "torch._dynamo.codegen:PyCodegen.make_call_generated_code",
            "self fn_name",
            "_capture.failure_path:call_graph",
            "Add the bytecode that takes over when the graph fails.",
        ),
        Patch(
            "traceback:walk_tb",
            None,
            "_capture.failure_path:keep_tracebacks_untraced",
            "A `GraphModule` reads the traceback of any error. Under `fullgraph`, Dynamo would "
            "trace that and raise its own.",
        ),
        Patch(
            "torch._dynamo.package:CompilePackage.source_id_from_fn",
            "fn",
            "_capture.precompile:source_id",
            "Keep the precompile cache apart from stock's.",
        ),
        Patch(
            "torch._dynamo.eval_frame:OptimizeContext.__call__",
            "self fn",
            "_checked.graph_breaks:optimize",
            "Let `inductor_checked` see the result of a function with graph breaks.",
        ),
    ],
    "lowering": [
        Patch(
            "torch._inductor.compile_fx:_compile_fx_main",
            "model_ example_inputs_ inner_compile decompositions? ignore_shape_env *? "
            "get_decomp_fn? compile_region_name?",
            "_lowering.stamp:before_autograd",
            "Turn asserts into check ops before any cache is asked.",
        ),
        Patch(
            "torch._inductor.compile_fx:_compile_fx_main",
            "model_ example_inputs_ inner_compile decompositions? ignore_shape_env *? "
            "get_decomp_fn? compile_region_name?",
            "_checked.compiling:compile_graph",
            "Add the automatic checks, under `inductor_checked` and inside `checked()`.",
        ),
        Patch(
            "torch._dynamo.guards:GuardBuilder.GRAD_MODE",
            "self guard",
            "_checked.compiling:add_guard",
            "Keep the code that is compiled inside `checked()` apart from other code.",
        ),
        Patch(
            "torch.amp.grad_scaler:GradScaler.scale",
            "self outputs",
            "_checked.scaler:scale",
            "Tell automatic checks which backward pass may overflow.",
        ),
        Patch(
            "torch.amp.grad_scaler:GradScaler.step",
            "self optimizer * **",
            "_checked.scaler:step",
            "Inside `checked()`, end a step that the scaler skips.",
        ),
        Patch(
            "torch.distributed.algorithms.join:Join.__enter__",
            "self",
            "_runtime.ranks:enter_join",
            "Know that other ranks may run out of inputs.",
        ),
        Patch(
            "torch.distributed.algorithms.join:Join.__exit__",
            "self type value traceback",
            "_runtime.ranks:leave_join",
            "Know that all have.",
        ),
        Patch(
            "torch.distributed.algorithms.join:Join._get_num_nonjoined_procs",
            "self",
            "_runtime.ranks:count_not_joined",
            "Have such a rank answer when the others ask whether a step has failed.",
        ),
        Patch(
            "torch._inductor.compile_fx:_compile_fx_inner",
            "gm example_inputs compile_region_name? **",
            "_lowering.stamp:after_autograd",
            "Do the same for those that decompositions add.",
        ),
        Patch(
            "torch._inductor.codegen.common:custom_backend_passes",
            None,
            "_lowering.cache_key:register",
            "Put the package's source in the cache keys.",
        ),
        Patch(
            "torch._inductor.compile_fx:partition_fn",
            "gm joint_inputs *? partitioner_fn_override? **",
            "_lowering.partition:partition_fn",
            "Keep each check in forward or in backward, and tell backward whether forward passed.",
        ),
        Patch(
            "torch._functorch.partitioners:get_default_op_list",
            "",
            "_lowering.partition:op_list",
            "Keep checks from changing what is saved for backward.",
        ),
        Patch(
            "torch._functorch.partitioners:reordering_to_mimic_autograd_engine",
            "gm",
            "_lowering.partition:reorder_backward",
            "Keep a check that comes before backward's first use of a gradient.",
        ),
        Patch(
            "torch._inductor.fx_passes.post_grad:reinplace_inplaceable_ops",
            "fake_tensor_updater graph *? rewire_auto_functionalized_outputs?",
            "_lowering.reinplace:reinplace_ops",
            "Keep inputs intact for a second run.",
        ),
        Patch(
            "torch._inductor.graph:GraphLowering.__init__",
            "self gm example_inputs shape_env graph_id cpp_wrapper aot_mode layout_opt "
            "extern_node_serializer is_inference is_backward is_const_graph const_output_index "
            "const_wrapper_code const_kernel_code const_module name inputs_to_check fx_wrapper "
            "get_decomp_fn? partition_plan?",
            "_lowering.driver:init",
            "Split each check into elementwise tests.",
        ),
        Patch(
            "torch._inductor.graph:GraphLowering.run_node",
            "self n",
            "_lowering.driver:run_node",
            "Protect the ops that follow a check.",
        ),
        Patch(
            "torch._inductor.scheduler:BaseSchedulerNode.has_side_effects",
            "self",
            "_lowering.schedule:has_side_effects",
            "Keep checks, whose buffers nothing reads.",
        ),
        Patch(
            "torch._inductor.scheduler:BaseSchedulerNode.decide_inplace_update",
            "self",
            "_lowering.schedule:decide_inplace_update",
            "Let a kernel reuse memory that its check has read.",
        ),
        Patch(
            "torch._inductor.scheduler:SchedulerNode.recompute_size_and_body",
            "self extra_indexing_constraints recompute_sizes_body_func",
            "_lowering.schedule:recompute",
            "Restore ordering edges, which torch 2.11 drops here.",
        ),
        Patch(
            "torch._inductor.scheduler:Scheduler.can_fuse",
            "self node1 node2 can_reorder allow_mix_order_reduction check_cycle?",
            "_lowering.schedule:can_fuse",
            "Keep checks out of kernels that can't hold them.",
        ),
        Patch(
            "torch._inductor.scheduler:Scheduler.shared_data_after_reordering_loop",
            "self node1 node2",
            "_lowering.schedule:reorder_loops",
            "Avoid a crash in torch 2.11.",
        ),
        Patch(
            "torch._inductor.scheduler:Scheduler.compute_last_usage",
            "self",
            "_lowering.schedule:compute_last_usage",
            "Check as early as possible, and verify the final order.",
        ),
        Patch(
            "torch._inductor.scheduler:ForeachKernelSchedulerNode.combinable_nodes",
            "nodes",
            "_lowering.schedule:combinable_nodes",
            "Keep the record out of combo kernels.",
        ),
        Patch(
            "torch._inductor.choices:InductorChoices.can_fuse",
            "scheduler node1 node2 shared_data_score",
            "_lowering.schedule:worth_fusing",
            "Fuse a check across a view. `register_inductor_choices` is missing before torch 2.15, "
            "and would replace the user's handler.",
        ),
        Patch(
            "torch._inductor.choices:InductorChoices.can_fuse_horizontal",
            "scheduler node1 node2 shared_data_score",
            "_lowering.schedule:worth_fusing",
            "The same, for kernels that only share an input.",
        ),
        Patch(
            "torch._inductor.codegen.common:CSEProxy.load",
            "self name index",
            "_lowering.emit:load",
            "Read from the record whether the checks so far have passed.",
        ),
        Patch(
            "torch._inductor.codegen.common:CSEProxy.store",
            "self name index value mode",
            "_lowering.emit:store",
            "Emit a check or a report in place of its store, and mask writes to inputs.",
        ),
        Patch(
            "torch._inductor.codegen.common:CSEProxy.to_dtype",
            "self * **",
            "_lowering.emit:to_dtype",
            "Test a half-precision value as it would be stored.",
        ),
        Patch(
            "torch._inductor.codegen.common:KernelArgs.cpp_argdefs",
            "self dtype_to_cpp_type",
            "_lowering.emit_cpp:argdefs",
            "Pass the record to a C++ kernel.",
        ),
        Patch(
            "torch._inductor.codegen.cpp_utils:CppCSEVariable.update_on_args",
            "self name args kwargs",
            "_lowering.emit_cpp:update_on_args",
            "Recognize tests for NaN and infinity, which have a faster form.",
        ),
        Patch(
            "torch._inductor.codegen.triton:TritonKernel.codegen_kernel",
            "self name",
            "_lowering.emit_triton:codegen_kernel",
            "Keep a report's trap, and widen the loads of a kernel that only checks.",
        ),
        Patch(
            "torch._inductor.codegen.triton:TritonKernel.gen_common_triton_imports",
            "cls",
            "_lowering.emit_triton:imports",
            "Import `_runtime.kernels`.",
        ),
        Patch(
            "torch._inductor.runtime.triton_heuristics:CachingAutotuner.bench",
            "self launcher * with_profiler **",
            "_lowering.emit_triton:bench",
            "Tune on a scratch record.",
        ),
        Patch(
            "torch._inductor.graph:GraphLowering.codegen",
            "self",
            "_lowering.wrapper:codegen",
            "Switch off overlapped launches, and let AOTInductor's text reach Python.",
        ),
        Patch(
            "torch._inductor.codegen.wrapper:PythonWrapperCodegen.generate_workspace_allocation",
            "self ws",
            "_lowering.wrapper:unless_record",
            "The record is passed as a workspace, but is not allocated by the wrapper.",
        ),
        Patch(
            "torch._inductor.codegen.wrapper:PythonWrapperCodegen.generate_workspace_deallocation",
            "self ws",
            "_lowering.wrapper:unless_record",
            "Nor is it freed there.",
        ),
        Patch(
            "torch._inductor.codegen.wrapper:PythonWrapperCodegen.generate_kernel_call",
            "self kernel_name call_args * device triton arg_types raw_keys raw_args triton_meta "
            "inductor_meta original_fxnode_name",
            "_lowering.wrapper:kernel_call",
            "Declare the record before its first use.",
        ),
        Patch(
            "torch._inductor.codegen.wrapper:PythonWrapperCodegen._generate_kernel_call_helper",
            "self kernel_name call_args * device triton arg_types raw_keys raw_args triton_meta "
            "inductor_meta graph_name original_fxnode_name current_stream_idx?",
            "_lowering.wrapper:tuning_call",
            "Give compile-time tuning a record of its own.",
        ),
        Patch(
            "torch._inductor.codegen.wrapper:PythonWrapperCodegen.add_benchmark_harness",
            "self output",
            "_lowering.wrapper:end_of_module",
            "End the generated module with its sites and its guard.",
        ),
        Patch(
            "torch._inductor.output_code:CompiledFxGraph.post_compile",
            "self example_inputs constants graph_kwargs",
            "_lowering.wrapper:post_compile",
            "Guard a CUDA graph, whose replay runs none of the module's code. Inside `deferred()`, "
            "wait before a graph that a failure would not stop.",
        ),
        Patch(
            "torch._inductor.output_code:CompiledFxGraph.__init__",
            "self current_callable graph gm output_strides disabled_cudagraphs_reason "
            "metrics_deltas counter_deltas cudagraphs example_inputs static_input_idxs "
            "compile_region_name? fx_kwargs inputs_to_check runnable_graph_str "
            "inductor_post_grad_graph_str compiled_fn_runner inductor_provenance_mapping_str "
            "inductor_provenance_stack_traces_str",
            "_lowering.exposure:note_exposure",
            "Note, for the caches too, what a graph could do after another's failure.",
        ),
        Patch(
            "torch._dynamo.guards:GuardBuilder.GRAD_MODE",
            "self guard",
            "_lowering.exposure:add_guard",
            "Compile such a graph again inside `deferred()`. Every frame has this guard, and a "
            "guard of our own would be pickled.",
        ),
        Patch(
            "torch.export.pt2_archive._package:AOTICompiledModel.__call__",
            "self * **",
            "_runtime.exposed:call_aot_model",
            "Inside `deferred()`, wait before an AOTInductor model.",
        ),
        Patch(
            "torch.cuda.graphs:CUDAGraph.capture_begin",
            "self pool capture_error_mode check_input_liveness?",
            "_runtime.user_graphs:capture_begin",
            "Give the checks in your own CUDA graph their records.",
        ),
        Patch(
            "torch.cuda.graphs:CUDAGraph.capture_end",
            "self",
            "_runtime.user_graphs:capture_end",
            "End that.",
        ),
        Patch(
            "torch.cuda.graphs:CUDAGraph.replay",
            "self",
            "_runtime.user_graphs:replay",
            "Have those records tell the `deferred()` block, if there is one.",
        ),
    ],
}
