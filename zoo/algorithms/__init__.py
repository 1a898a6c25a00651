"""Our own algorithms, and more options for SB3's. Stock SB3 loads what they save."""
