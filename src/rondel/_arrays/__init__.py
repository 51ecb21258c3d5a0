"""Adapters, which let the collectives work on the arrays of any library."""
