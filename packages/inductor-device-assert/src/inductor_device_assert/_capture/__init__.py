"""Dynamo and export: turn a branch that can only raise into a check in the graph.

An *arm* is the code on one side of a branch. The ways to write a check, where a new one goes:

branches       a branch on a tensor, read through `flow`
calls          `torch._assert`, `.item()` and other calls. `substitutes` stand in for some
scalars        Python numbers that come from tensors, with the exact arithmetic of `integers`
public_check   the public `check`
export         branches in non-strict export, which has real `frames`, judged by `export_safety`

Whether it is safe:

trace          one trace's state, and how to start again without what did not work out
skippable      code that eager may skip must be what `allowed` lists
effects        what the call has changed before the check; `handlers` is what surrounds it
planning       chooses how the error will be raised, or leaves the check to a graph break

The error:

arm, outline   the arm that raises, cut out, and run on dummy values at compile time
failure_path   on failure, starts a `second_run` of the frame, which a `tripwire` stops at the
               check. Where it can't, runs the arm on `variables` and tensors from `recompute`
precompile     keeps Dynamo's own cache apart from stock's
"""
