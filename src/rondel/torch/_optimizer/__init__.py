"""Checks the options of `DistributedOptimizer`, and attaches the features that they ask for."""
