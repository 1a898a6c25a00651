"""From a SOURCE to local files."""
