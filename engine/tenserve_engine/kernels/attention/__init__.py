"""Scaled dot-product attention, grouped-query attention and rotary embeddings."""
