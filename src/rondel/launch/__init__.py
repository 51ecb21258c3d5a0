"""The launcher behind `rondel run` and `rondel.run`. Everything in this package is internal.

    LaunchConfig -> LaunchPlan -> Job -> mpirun, or `own` -> rank_wrapper -> the user's command
                                   ^-- mpirun_output <---------------------------'

`plan` turns the user's `config` into a command line, with the help of `hosts`, `slurm`, `mpirun`,
`mpirun_args` and `environment`. `job` runs that command, shows its `output`, and finds the
`root_cause` of a failure. Without MPI, the command is Rondel's `own` launcher. On each host,
`rank_wrapper` sets up one rank's `cpu_binding`, `network` and `stdin`, and tells it of the
`meeting` place. A bad config raises `ValueError`; a machine that cannot serve it raises
`RondelError`.
"""
