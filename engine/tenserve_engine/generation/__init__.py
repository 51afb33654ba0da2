"""Generates token ids from decoders, for many sequences at once. It knows no text."""
