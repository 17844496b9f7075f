"""Every function that is wrapped, by the module that defines it."""

#: A name in the module, the leading parameters that the hook relies on, and the hook.
#: A row with no hook names something that the hooks use, and only has to exist.
Hook = tuple[str, str, str]

HOOKS: dict[str, tuple[Hook, ...]] = {
    # Tracing
    "torch.fx.proxy": (("_COPY_META_FIELDS", "", ""),),
    "torch.export._trace": (
        ("_non_strict_export", "", "tracing.export"),
        ("_strict_export", "", "tracing.export"),
        ("_produce_aten_artifact", "gm mod", "asserts.finish_export"),
        ("_normalize_nn_module_stack", "gm_torch_level root_cls", "tracing.name_modules"),
    ),
    "torch.export.exported_program": (("_decompose_exported_program", "", "tracing.export"),),
    "torch.fx.experimental.proxy_tensor": (
        ("_ModuleStackTracer.create_node", "self", "tracing.create_node"),
        ("_ModuleStackTracer.call_module", "self", "tracing.call_module"),
    ),
    "torch._dynamo.output_graph": (("OutputGraph.create_node", "self", "dynamo.create_node"),),
    "torch._dynamo.variables.torch": (
        ("TorchInGraphFunctionVariable.call_function", "self tx args kwargs", "dynamo.call"),
    ),
    "torch._dynamo.utils": (("get_current_node", "", ""),),
    # Runtime asserts
    "torch.fx.experimental.symbolic_shapes": (
        ("ShapeEnv.guard_or_defer_runtime_assert", "self orig_expr", "checks.defer"),
        ("ShapeEnv._update_var_to_range", "self symbol", "checks.narrow"),
        ("ShapeEnv.evaluate_sym_node", "", ""),
    ),
    "torch.fx.passes.runtime_assert": (
        ("insert_deferred_runtime_asserts", "gm shape_env name export", "asserts.insert"),
    ),
    "torch._export.utils": (
        ("_insert_aten_to_metadata_assert_pass", "gm", "asserts.insert_dtype_asserts"),
        ("_collect_param_buffer_metadata", "mod", "passes.collect_parameter_meta"),
    ),
    "torch.export._unlift": (
        ("_unlift_exported_program_lifted_states", "ep", "failure.module"),
        ("_insert_copy_for_mutations", "gm", "passes.insert_copies"),
    ),
    # Transformations
    "torch._export.passes.replace_with_hop_pass_util": (
        ("_replace_with_hop_helper", "node enter_block_node", "passes.wrap_block"),
    ),
    "torch._higher_order_ops.wrap": (
        ("WrapWithSetGradEnabled.__call__", "self", "passes.run_block"),
        ("WrapWithAutocast.__call__", "self", "passes.run_block"),
    ),
    "torch.export.unflatten": (
        ("UnflattenedModule.__init__", "self", "passes.unflatten"),
        ("_fix_nn_module_stacks", "graph", "passes.fix_module_stacks"),
        ("_ModuleFrame.uplift_common_custom_metadata", "self", "passes.lift_annotation"),
    ),
    "torch.fx.passes.split_module": (("split_module", "m", "passes.split_module"),),
    "torch.fx.subgraph_rewriter": (("_replace_pattern", "gm", "passes.replace_pattern"),),
    "torch._functorch._aot_autograd.graph_capture": (("_create_graph", "", "passes.aot_graph"),),
    "torch._functorch._aot_autograd.utils": (
        ("copy_fwd_metadata_to_bw_nodes", "fx_g", "passes.label_backward"),
    ),
    "torch._inductor.pattern_matcher": (
        ("PatternMatcherPass.apply", "self gm", "passes.match_patterns"),
    ),
    "torch.fx.passes.graph_transform_observer": (
        ("GraphTransformObserver.apply_gm_pass", "self", "passes.inductor_pass"),
        ("GraphTransformObserver.apply_graph_pass", "self", "passes.inductor_pass"),
    ),
    "torchao.quantization.pt2e.quantize_pt2e": (
        ("prepare_pt2e", "model", "passes.quantize"),
        ("prepare_qat_pt2e", "model", "passes.quantize"),
        ("convert_pt2e", "model", "passes.quantize"),
    ),
    # Save and load
    "torch._export.serde.serialize": (
        ("GraphModuleSerializer.serialize_metadata", "self node", "serde.save_node"),
        ("GraphModuleSerializer.serialize", "self graph_module", "serde.save_inputs"),
        ("GraphModuleDeserializer.deserialize_metadata", "self metadata", "serde.load_node"),
        ("GraphModuleDeserializer.deserialize", "self serialized_graph_module", "serde.load"),
    ),
}
