"""From a recipe or a SOURCE to a live model."""
