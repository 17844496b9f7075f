"""Get the values from a device's log instead.

etdump   read the values; `archive` helps to read the weights
events   find the node of each
origin   refuse files that don't belong together
dump     `compare_dump`, which joins these to the judge
"""
