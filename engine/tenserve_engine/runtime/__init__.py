"""Plans a graph and runs it."""
