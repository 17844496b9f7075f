"""Automatic checks: `inductor_checked` and `checked()` find NaNs and bad indices with no asserts.

They are a client of the other folders, through `_ir.op` and `_lowering.client`. A new automatic
check gets a name in `selection`. If it is of an op's operands, its range goes in `rules`.

To detect a failure, only operands and results are tested:

compiling     for the `backend` or a block: check ops on `operands`, `flex`'s too, and `results`
graph_breaks  tells which graphs end in a break, where a `held_error` waits for the call's end
eager_guards  in eager code, by `range_check`, with its `range_kernel` or `finite_kernel`
floats        finds NaNs in a tensor of any dtype
scaler        tells when gradients may overflow

To find its cause, a call runs a second time:

calls         what is kept for that, of `graph_calls` and `module_calls`; `modules` names them
diagnosis     runs it under the `tracer`, with Inductor's `seeds`
cause         follows the bad element back
saving        writes it all to a folder

`checked()` is a `block`, whose `watcher` follows the `steps` of training and their `buffers`,
with `buffer_copies` or, for the largest, `constants`. Its ranks are by default those of the `world`
that work together.
"""
