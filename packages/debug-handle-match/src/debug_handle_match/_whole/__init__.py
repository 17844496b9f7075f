"""Run the user's function from end to end, and decide whether another run of it is right.

state      the tensors and objects that it can reach, and how to put them back
program    its calls, with their outputs, gradients and written state
yardstick  how far from the eager run rounding can take those
shaken     an eager run with other rounding errors
float64    an eager run with almost none
locator    the line that each op comes from
diverge    the first op at which two runs part
"""
