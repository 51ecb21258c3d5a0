"""Elastic training: the state that ranks commit, and the supervisor that restarts them."""
