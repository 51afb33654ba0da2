"""The compiled half of this family. Importing its modules imports numba."""
