"""What the hooks work out about a check at compile time.

flow        where a function's bytecode can go: does this arm only raise?
outline     the error that such an arm raises, as far as stand-ins can tell
branching   torch's checking functions, written as branches
conditions  the elementwise tests that a condition is made of
selection   the checks that `inductor_checked` was asked for
"""
