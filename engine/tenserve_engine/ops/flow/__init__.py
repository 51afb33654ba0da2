"""Control flow, and the sequences and optionals that it passes around."""
