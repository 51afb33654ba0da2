"""Convolution and pooling over channels-last images."""
