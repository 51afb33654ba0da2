"""What happens once: a graph and options become a program."""
