"""LSTM and GRU."""

from tenserve_engine.kernels.recurrent import plan  # noqa: F401 (they declare kernels)
