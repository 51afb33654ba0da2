"""What can be proved about a graph without running it."""
