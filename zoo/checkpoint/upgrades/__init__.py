"""One small step for each change in SB3."""
