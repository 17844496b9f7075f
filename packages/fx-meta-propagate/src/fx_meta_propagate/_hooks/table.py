"""Every function that is wrapped, by the module that defines it."""

#: A name in the module, all of the function's parameters, and the hook. The parameters are a
#: regular expression, except that `*` is `*args` or the bare star, and `**` is `**kwargs`.
#: torchao and ExecuTorch are released apart from torch, so only their first parameters are fixed.
#: A row with no hook names something that the hooks use, and only has to exist.
Hook = tuple[str, str, str]

_EXPORT = (
    "mod args kwargs dynamic_shapes preserve_module_call_signature orig_in_spec"
    " prefer_deferred_runtime_asserts_over_guards _to_aten_func"
)

HOOKS: dict[str, tuple[Hook, ...]] = {
    # Tracing
    "torch.fx.proxy": (("_COPY_META_FIELDS", "", ""),),
    "torch.export._trace": (
        ("_non_strict_export", _EXPORT, "guards.export"),
        ("_strict_export", _EXPORT, "guards.export"),
        (
            "_produce_aten_artifact",
            "* gm mod constant_attrs graph_signature pre_dispatch fake_args fake_kwargs"
            " fake_params_buffers _prettify_placeholder_names",
            "asserts.finish_export",
        ),
        ("_normalize_nn_module_stack", "gm_torch_level root_cls", "tracing.name_modules"),
    ),
    "torch.export.exported_program": (
        (
            "_decompose_exported_program",
            "ep * cia_to_decomp python_decomp_table joint_loss_index decompose_custom_triton_ops",
            "guards.decompose",
        ),
    ),
    "torch.fx.experimental.proxy_tensor": (
        ("_ModuleStackTracer.create_node", "self * **", "tracing.create_node"),
        ("_ModuleStackTracer.call_module", "self m forward args kwargs", "tracing.call_module"),
    ),
    "torch._dynamo.output_graph": (("OutputGraph.create_node", "self * **", "dynamo.create_node"),),
    "torch._dynamo.variables.torch": (
        ("TorchInGraphFunctionVariable.call_function", "self tx args kwargs", "dynamo.call"),
    ),
    "torch._dynamo.symbolic_convert": (("tls", "", ""),),
    "torch._dynamo.utils": (("get_current_node", "", ""),),
    # Guards, runtime asserts and failures
    "torch.fx.experimental.symbolic_shapes": (
        ("ShapeEnv.guard_or_defer_runtime_assert", "self orig_expr msg fx_node", "checks.defer"),
        (
            "ShapeEnv._update_var_to_range",
            "self symbol vr vr_sloc * is_constraint",
            "checks.narrow",
        ),
        (
            "ShapeEnv.evaluate_sym_node",
            "self sym_node( size_oblivious)? fallback_value",
            "guards.evaluate",
        ),
    ),
    "torch.fx.passes.runtime_assert": (
        ("insert_deferred_runtime_asserts", "gm shape_env name export", "asserts.insert"),
    ),
    "torch._export.utils": (
        ("_insert_aten_to_metadata_assert_pass", "gm", "asserts.insert_dtype_asserts"),
        ("_collect_param_buffer_metadata", "mod", "passes.collect_parameter_meta"),
        (
            "_check_input_constraints_for_graph",
            "input_placeholders flat_args_with_path range_constraints",
            "running.check_inputs",
        ),
    ),
    "torch.export._unlift": (
        ("_unlift_exported_program_lifted_states", "ep check_guards", "running.module"),
        (
            "_insert_copy_for_mutations",
            "gm mutated_outputs unlifted_name_to_node input_name_to_node",
            "passes.insert_copies",
        ),
    ),
    "torch.fx.graph_module": (("GraphModule.recompile", "self", "running.recompile"),),
    "torch.fx.interpreter": (
        ("Interpreter.run", "self * initial_env enable_io_processing", "running.interpret"),
    ),
    # Transformations
    "torch._export.passes.replace_with_hop_pass_util": (
        ("_replace_with_hop_helper", "node enter_block_node wrap_hoo", "passes.wrap_block"),
    ),
    "torch._higher_order_ops.wrap": (
        (
            "WrapWithSetGradEnabled.__call__",
            "self enable_grad wrapped_func * **",
            "passes.run_block",
        ),
        (
            "WrapWithAutocast.__call__",
            "self device_type dtype enabled cache_enabled wrapped_func * **",
            "passes.run_block",
        ),
    ),
    "torch.export.unflatten": (
        ("UnflattenedModule.__init__", "self export_module flat_args_adapter", "passes.unflatten"),
        ("_fix_nn_module_stacks", "graph", "passes.fix_module_stacks"),
        ("_ModuleFrame.uplift_common_custom_metadata", "self", "passes.lift_annotation"),
    ),
    "torch.fx.passes.split_module": (
        (
            "split_module",
            "m root_m split_callback qualname_map keep_original_order keep_original_node_name"
            " keep_original_input_name * partition_affix( tuple_return)?",
            "passes.split_module",
        ),
    ),
    "torch.fx.subgraph_rewriter": (
        (
            "_replace_pattern",
            "gm pattern replacement match_filters ignore_literals replacement_callback"
            " node_name_match",
            "passes.replace_pattern",
        ),
    ),
    "torch._functorch._aot_autograd.graph_capture": (
        ("_create_graph", "f args args_descs * aot_config", "passes.aot_graph"),
    ),
    "torch._functorch._aot_autograd.utils": (
        ("copy_fwd_metadata_to_bw_nodes", "fx_g", "passes.label_backward"),
    ),
    "torch._inductor.pattern_matcher": (
        ("PatternMatcherPass.apply", "self gm", "passes.match_patterns"),
    ),
    "torch.fx.passes.graph_transform_observer": (
        ("GraphTransformObserver.apply_gm_pass", "self pass_fn", "passes.inductor_pass"),
        ("GraphTransformObserver.apply_graph_pass", "self pass_fn", "passes.inductor_pass"),
    ),
    "torchao.quantization.pt2e.quantize_pt2e": (
        ("prepare_pt2e", "model( .+)?", "passes.quantize"),
        ("prepare_qat_pt2e", "model( .+)?", "passes.quantize"),
        ("convert_pt2e", "model( .+)?", "passes.quantize"),
    ),
    # Inductor and AOTInductor
    "torch._inductor.ir": (
        ("AssertScalar.codegen", "self wrapper", "compiled_asserts.scalar_assert"),
    ),
    "torch._inductor.codegen.cpp": (
        ("CppKernel.check_bounds", "self expr size lower upper", "compiled_asserts.check_bounds"),
    ),
    "torch._inductor.codegen.triton": (
        (
            "TritonKernel.check_bounds",
            "self expr size lower upper",
            "compiled_asserts.check_bounds",
        ),
        ("TritonKernel.codegen_static_numels", "self code", "aot_inductor.size_blocks"),
    ),
    "torch._inductor.scheduler": (
        ("Scheduler.codegen_extern_call", "self scheduler_node", "aot_errors.call_library"),
    ),
    "torch._inductor.compile_fx": (
        (
            "compile_fx_aot",
            "model_ example_inputs_ inner_compile config_patches",
            "aot_inductor.compile_model",
        ),
    ),
    "torch._inductor.codegen.wrapper": (
        ("PythonWrapperCodegen.codegen_inputs", "self", "aot_inductor.test_inputs"),
    ),
    "torch._inductor.codegen.cpp_wrapper_cpu": (
        ("CppWrapperCpu.generate", "self is_inference", "aot_errors.finish"),
    ),
    # ExecuTorch
    "torch.fx.passes.infra.pass_base": (
        ("PassBase.__call__", "self graph_module", "lowering.run_pass"),
    ),
    "executorch.exir.backend.backend_api": (
        (
            "_insert_lowered_submodule",
            "submodule_program owning_program call_submodule_node submodule_output_node( .+)?",
            "lowering.insert_delegate",
        ),
    ),
    "executorch.exir.program._program": (
        ("EdgeProgramManager.to_executorch", "self( .+)?", "lowering.to_executorch"),
    ),
    # Save and load
    "torch._export.serde.serialize": (
        ("GraphModuleSerializer.serialize_metadata", "self node", "serde.save_node"),
        ("GraphModuleSerializer.serialize", "self graph_module", "serde.save_inputs"),
        ("GraphModuleDeserializer.deserialize_metadata", "self metadata", "serde.load_node"),
        (
            "GraphModuleDeserializer.deserialize",
            "self serialized_graph_module serialized_state_dict constants example_inputs"
            " symbol_name_to_range",
            "serde.load",
        ),
    ),
}
