"""Scores, video and plots."""
