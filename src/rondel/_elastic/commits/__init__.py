"""Keeps the commits of an elastic job on its hosts' own disks. Everything here is internal.

A commit has one or more parts. Part 0 is rank 0's state. If ranks have state of their own, such as
a sharded optimizer's, part 1 + r is that of rank r. Each part goes to the disk of its own host and
of the next, so the commit outlives any one host.

    store        `CommitStore` writes the commits of one state, and finds the last one again
    folder_lock  keeps other jobs out of the folder
    replication  brings all parts of a commit to every host
    writer       writes one commit in the background
    files        the format of a part, and one host's folder of parts
    snapshot     copies a value into bytes that can wait in memory or go to a file
"""
