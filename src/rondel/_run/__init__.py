"""`rondel.run` calls a function on the ranks of a new job."""
