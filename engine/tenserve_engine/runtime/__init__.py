"""What happens on each run of a program."""
