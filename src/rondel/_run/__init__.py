"""`rondel.run`, which calls a function on the ranks of a new job."""
