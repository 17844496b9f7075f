"""Dynamo and export: turn a branch that can only raise into a check in the graph.

Spellings, which is where a new one goes:

branches       a branch on a tensor, read through `flow`
calls          `torch._assert`, `.item()` and other calls. `torch_asserts` has some as branches
scalars        Python numbers that come from tensors, with the exact arithmetic of `integers`
elementwise    the public `check`
export         branches in non-strict export, which has real `frames`, judged by `export_safety`

Whether it is safe:

trace          one trace's state, and how to start again without what did not work out
skippable      code that eager may skip must be what `allowed` lists
effects        what the call has changed before the check; `handlers` is what surrounds it
planning       chooses how the error will be raised, or leaves the check to a graph break

The error:

arm, outline   the code that raises, cut out, and run on stand-ins at compile time
failure_path   on failure, starts a `second_run` with a `tripwire`, or else runs the arm on
               `variables`, with tensors from a `replay`
precompile     keeps Dynamo's own cache apart from stock's
"""
