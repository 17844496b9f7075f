"""Dynamo and export: turn a branch that can only raise into a check in the graph."""
