"""Everything that touches torch's private names, in the order that an assert passes through it.

capture    Dynamo: an `assert` statement becomes a marked `_assert_async` node
ops        every assert op survives dead-code elimination and vmap
stamp      the node's place in the source becomes its argument, and so part of the cache key
partition  the node stays in forward or in backward, wherever it was written
rewrite    its condition becomes elementwise tests
lower      the tests become IR `nodes`, and `protect` puts harmful ops behind them
schedule   what may fuse, and reports as early as possible
emit       C++ and Triton (`emit_cpp`, `emit_triton`) that write to the record
wrapper    host code that passes the record, and raises
"""
