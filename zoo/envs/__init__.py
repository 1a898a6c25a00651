"""Envs: naming one, recording a live one as a spec, and building a live one from a spec."""
