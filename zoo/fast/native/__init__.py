"""Compiling the kernels once, loading them, and running lists of them on one or two threads."""
