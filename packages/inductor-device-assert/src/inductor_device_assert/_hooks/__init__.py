"""Everything that touches torch's private names, in the order that an assert passes through it.

capture    Dynamo: an `assert` becomes a marked node, unless `catching` finds a handler for it
ops        every assert op survives dead-code elimination and vmap
stamp      the node's place in the source becomes its argument, and so part of the cache key
partition  the node stays in forward or in backward, wherever it was written
rewrite    its condition becomes elementwise tests
lower      the tests become IR `nodes` on a `timeline`; `protect` puts `hazards` behind them
schedule   what may fuse, and reports as early as possible
emit       C++ and Triton (`emit_cpp`, `emit_triton`) that write to the record
wrapper    `host_code` that passes the record, and raises
"""
