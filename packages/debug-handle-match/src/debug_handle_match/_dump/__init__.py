"""Get the values from a device's log instead.

etdump     read the values; `archive` helps to read the weights
schedule   find the instruction that runs each node
events     find the node of each value
method     carry those values over to the reference
history    choose a run, and find the buffers that it started from
rounding   excuse what integer kernels round differently
origin     refuse files that don't belong together
dump       `compare_dump`, which joins these to the judge
"""
