"""Building, loading and saving SB3 models."""
