"""Checkpoints as inert data."""
