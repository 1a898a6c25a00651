"""The file formats inside and beside a checkpoint, read as inert values."""
