"""The keys of `node.meta` that this package carries."""

#: Where a node came from, in torch's own terms.
PLACE = ("stack_trace", "nn_module_stack", "custom")
#: Which node of an earlier graph it is.
LINEAGE = ("from_node", "debug_handle")

#: True if the place was taken from another node instead of being recorded while tracing.
INFERRED = "origin_inferred"
#: The places of the other nodes that were merged into this one.
MERGED = "origin_merged"
#: On a runtime assert: the user's message and variable names.
CHECK = "runtime_check"
#: On a program's first input: the lines that asked for its guards. Retracing does not copy it.
GUARDS = "input_guards"

#: Keys named with `register_key`.
registered: list[str] = []


def unknown_to_torch() -> list[str]:
    """The keys that torch would neither copy when it retraces nor write when it saves."""
    return ["debug_handle", INFERRED, MERGED, CHECK, *registered]
