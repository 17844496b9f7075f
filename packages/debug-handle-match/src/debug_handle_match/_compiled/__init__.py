"""Check what `torch.compile` makes of a function.

check    the steps, in order
capture  the graphs that Dynamo hands over, and what they are called with
joint    a forward and backward pass as one graph of ATen ops, and its rows
case     a few calls of a graph, compiled apart: the test behind a culprit, its stage and its script
"""
