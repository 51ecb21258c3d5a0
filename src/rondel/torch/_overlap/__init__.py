"""With `overlap_forward=True`, a `deferred_step` lets the next forward pass start early."""
