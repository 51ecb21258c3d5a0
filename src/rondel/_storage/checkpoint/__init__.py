"""The folder of a checkpoint, whatever framework fills its files. The package is internal.

`index` names the latest whole save, and holds the checksums of its files. `checksums` finds damage
in a save's files, with the work shared among the ranks. `folder` replaces one save by the next, and
keeps a save while it is being loaded.
"""
