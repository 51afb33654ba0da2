"""Finds, loads, schedules and counts. Knows nothing of HTTP."""
