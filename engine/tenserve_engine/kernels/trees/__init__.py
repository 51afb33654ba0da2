"""Decision tree ensembles."""
