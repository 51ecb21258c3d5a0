"""This internal package keeps the commits of an elastic job on its hosts' own disks.

A commit has one or more parts. Part 0 is rank 0's state. If ranks have state of their own, such as
a sharded optimizer's, part 1 + r is that of rank r. Each part goes to the disk of its own host and
of the next, so the commit outlives any one host.

`store` writes the commits of one state, and finds the last one again. `folder_lock` keeps other
jobs out of the folder. `snapshot` copies a value into bytes that can wait in memory or go to a
file. `writer` writes one commit in the background, and `replication` brings all its parts to every
host. `files` defines the format of a part, and one host's folder of parts.
"""
