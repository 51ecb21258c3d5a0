"""Keeps the commits of an elastic job on its hosts' own disks. Everything here is internal.

A commit has one or more parts. Part 0 is rank 0's state. If ranks have state of their own, such as
a sharded optimizer's, part 1 + r is that of rank r. Each part goes to the disk of its own host and
of the next, so the commit outlives any one host.

    frozen    values, as bytes that can wait in memory or go to a file
    files     the format of a part, and a folder of them
    writer    stores a commit in the background
    spread    brings all parts of a commit to every host
    claim     keeps other jobs out of the folder
    keeper    the commits of one state, and the way back to the last
    attributes   what a user's own state has saved
    running   what `commit()` and `@run` do
"""
