"""Decision tree ensembles."""

from tenserve_engine.kernels.trees import plan  # noqa: F401 (they declare kernels)
