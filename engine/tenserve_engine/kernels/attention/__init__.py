"""Scaled dot-product attention, grouped-query attention and rotary embeddings."""

from tenserve_engine.kernels.attention import cached, grouped, plan, rotary  # noqa: F401 (they declare kernels)
