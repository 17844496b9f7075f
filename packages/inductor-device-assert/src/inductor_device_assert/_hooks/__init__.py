"""Everything that touches torch's private names, in the order that an assert passes through it.

dynamo    a branch that can only raise becomes an assert node
export    the same, where non-strict export runs the Python itself
ops       the assert ops, which survive dead-code elimination and vmap
inductor  the node becomes part of a kernel, and its failure an exception
backend   `inductor_checked`, which needs no asserts to be written

The other modules serve these.
"""
