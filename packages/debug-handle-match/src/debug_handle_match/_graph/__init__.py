"""An exported program, in the form that the other steps work on.

model    a private copy, with its `blocks` inlined
ops      what one node does
memory   which nodes share memory
align    which node of the candidate holds the same value, in part by its `lineage`
"""
