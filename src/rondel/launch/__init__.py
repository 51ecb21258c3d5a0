"""Starts a job. `rondel.run` is public; everything in this package is internal.

    request -> plan -> mpirun -> rank -> the user's command, on each host
                 job <- output <---'

`plan` turns a request into mpirun's command line, `job` runs it, and `rank` stands between mpirun
and each rank's command. A bad request is a `ValueError`; a machine that cannot serve it is a
`RondelError`.
"""

__all__: list[str] = []
