"""What runs beside the kernels.

layout          the *record*: the words that a failed check writes, and how to read them
kernels         the Triton functions that write them
ring            a graph's records on a GPU
status          the word that they share, through which one failure stops all later harm
guard           around one call: hand out a record, wait for it, raise
wrapper_calls   what Inductor's generated wrapper calls between kernels
failure         the exception; `eager` raises the same one where nothing is compiled
deferred_block  `deferred()`, which waits later, and in which all `ranks` can raise together
threads         torch's state for the calling thread

And what a block does for the rest of a program:

optimizers      skip a step, or wait before it
user_graphs     hear of a failure in a CUDA graph that the user has captured
exposed         wait before compiled code that does not read the status

Generated code uses the names that are exported here.
"""

from .guard import Graph
from .wrapper_calls import fail, if_due, mark, record, record_handle, wait

__all__ = ["Graph", "fail", "if_due", "mark", "record", "record_handle", "wait"]
