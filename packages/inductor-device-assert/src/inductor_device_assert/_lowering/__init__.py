"""Inductor: test each check inside the kernels, record a failure, and have the host raise.

Before lowering:

stamp       an assert in any form becomes the check op; `cache_key` covers what that leaves out
partition   the op stays in forward or in backward, wherever it was written
reinplace   inputs that a second run will need stay as they were
rewrite     its condition becomes elementwise tests, less any `redundancy`

During it:

driver      gives a graph its `state`, and shows each node to `protect`
primitives  turn the tests into `buffers`, which a `timeline` puts in order
protect     makes the ops in `_ir.hazards` harmless after a failed check
schedule    says what may fuse, and runs checks as early as possible

After it:

emit        C++ and Triton (`emit_cpp`, `emit_triton`) that write to the record
wrapper     `host_code` that passes the record to the kernels, and raises; `aot_code` with no Python
exposure    what the graph could still do after another's failure, and how a block deals with that

`client` is how `_checked` adds checks of its own.
"""
