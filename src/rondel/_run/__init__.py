"""A function is called on the ranks of a new job.

For `rondel.run`, the `driver` starts the ranks, and each is a `worker`. Under Ray and Spark, a
cluster has started the processes: `seating` makes ranks of them, each takes its `seat`, and a task
of Spark's runs the function in a `child`. A worker and a child each make one `attempt`. All share
`pickling` and `failures`.
"""
