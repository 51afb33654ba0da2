"""Texts, images and records to a model's inputs, and its outputs to answers. Knows no HTTP."""
