"""Hyperparameter files as typed values."""
