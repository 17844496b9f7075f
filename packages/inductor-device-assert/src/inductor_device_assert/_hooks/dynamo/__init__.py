"""Dynamo: keep a branch that can only raise in the graph, as a check.

branches     a branch on a tensor: which arm raises, and what may run before it does
scalars      Python numbers and bools that come from tensors, such as `.item()`, stay tensors
calls        `torch._assert`, `torch._check` and the like are traced as the branches that they are
speculation  all of that can be taken back, and stock Dynamo then has its way
capture      the check becomes a node, unless `catching` finds a handler for its error
arm          the code that builds the error becomes a function, of the frame's `variables`
explain      when the check fails, that function runs, on tensors from a `replay`
pieces       `inductor_checked` learns which graphs end in a break
precompile   Dynamo's own cache tells this package's code from stock's
"""
