"""Records every rank's operations, and writes them to one Chrome trace."""
