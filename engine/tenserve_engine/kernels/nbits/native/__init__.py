"""The compiled half of products with narrow weights."""
