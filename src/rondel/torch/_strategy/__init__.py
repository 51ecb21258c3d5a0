"""When the ranks combine their work: the interface that the wrapped optimizer calls."""
