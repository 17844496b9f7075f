"""Decide which of those values are wrong by themselves.

replay     run the reference's ops on the runtime's values
judge      compare the two by `distance`, and `indices` by what they pick
tolerance  the error that rounding explains
jitter     the error that a badly conditioned op explains
reconcile  errors that cancel
"""
