"""The names that Horovod keeps in `horovod.common`."""
