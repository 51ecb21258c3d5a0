"""The folder of a checkpoint, whatever framework fills its files. Everything here is internal.

index    which save is the latest whole one, and the checksums of its files
sums     finds damage in a save's files, with the work shared among the ranks
folder   replaces one save by the next, and keeps a save for those who are loading it
tenancy  keeps other jobs out between the saves of the job that uses the folder
"""
