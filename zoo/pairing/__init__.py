"""Which statistics, and which other files, belong to a checkpoint: by their names, then by their content."""
