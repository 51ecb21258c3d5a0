"""Saves and loads a model and its optimizer, so that no rank needs more than its own part.

    folder/checkpoint.json          which save is the latest whole one, and its files' checksums
    folder/save-ID/checkpoint.json  a copy, from which a damaged index can be restored
    folder/save-ID/common.pt        whole weights, the optimizer's groups, `extra`, who has what
    folder/save-ID/weights-N.pt     at stage 3, that rank's boxes of the weights
    folder/save-ID/rank-N.pt        the optimizer's state of that rank's boxes
    folder/save-ID/own-N.pt         with compression, that rank's residuals
    folder/save-ID/local-N.pt       with `mark_local`, that rank's own tensors and their state

A save counts from the moment at which checkpoint.json is replaced. `contents` decides what goes
into these files, and `saved` reads them. `export` and `load_weights` deal with weights alone.
"""
