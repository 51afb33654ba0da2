"""What the Open Inference Protocol means, whichever transport carries it."""
