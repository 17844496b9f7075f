"""`inductor_checked`: find NaNs, bad indices and zero divisors with no asserts written.

It is a client of the other folders, through `_ir.op` and `_lowering.client`. A new automatic check
gets a name in `selection`, and a function in `operands` if it tests an op's operands.

backend       the entry point, and the `selection` that its options make
operands      adds check ops on indices and divisors
results       the values that must hold no NaN
watches       the ops that could have made one. Each is *watched*: it gets a flag in the record
instrument    lowers both of those
diagnosis     on failure, follows the flags back to the op that made the NaN
graph_breaks  tells which graphs end in a break, where a `held_error` waits for the call's end
"""
