"""The run folder: its names, its lock, and the readers and writers of its logs."""
