"""Inductor: test each assert inside the kernels, record a failure, and raise on the host.

stamp      the node's place in the source becomes its argument, and so part of the cache key
implied    `inductor_checked` adds asserts on indices and divisors, and `watch`es its `results`
partition  the node stays in forward or in backward, wherever it was written
reinplace  inputs that its message will need stay as they were
rewrite    its condition becomes elementwise tests, less any `redundancy`
lower      `lowerings` make the tests IR `nodes` on a `timeline`; `protect` puts `hazards` behind
           them, and the `watcher` puts watches into other ops' kernels
schedule   what may fuse, and reports as early as possible
emit       C++ and Triton (`emit_cpp`, `emit_triton`) that write to the record
wrapper    `host_code` that passes the record, and raises
"""
