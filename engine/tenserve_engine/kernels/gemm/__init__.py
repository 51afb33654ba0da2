"""Float32 matrix products, and the register tile that the other families build on."""
