"""The check op, which is the common language of the other folders, and facts about ATen graphs.

This is about FX graphs. The nodes of Inductor's own IR are in `_lowering.buffers`.

op          "check this condition, show these values, at this site": how to add one and find one
site        what a check says and raises; `place` is where it was written
encoding    a site as a string, so that it can be the op's argument
message     a site's text, for an exception or for compiled code
conditions  the elementwise tests that a condition is made of
hazards     which ops could do harm after a failed check. Add a new one here
keep_alive  what keeps asserts through dead-code elimination and `vmap`
fx, shards  helpers for FX graphs and for DTensors
"""
