"""Env ids and the one env builder."""
