"""`sensitivity`: what each quantized layer costs the output, and which to leave in float.

sources     find the candidate's quantizers and changed weights, and their places in the reference
layers      group those by the ops that must be in float for them to go
simulation  run the reference with any of them switched on
estimate    what each would cost by itself, for all at once, from the output's gradient
analysis    measure the worst
target      search for the fewest layers to leave in float
plan        the result
"""
