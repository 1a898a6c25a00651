"""The arithmetic, as plain loops that numba compiles. Nothing here imports numba or torch."""
