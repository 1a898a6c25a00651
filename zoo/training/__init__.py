"""A run: its folder, logs, guards and resume state."""
