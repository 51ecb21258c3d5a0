"""The collectives on torch's tensors."""
