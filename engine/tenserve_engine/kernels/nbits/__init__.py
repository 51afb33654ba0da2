"""Products with weights of 2, 4 or 8 bits that are quantized in blocks (`MatMulNBits`)."""
