"""Telling stock SB3 code, which `zoo` may stand in for, from code that it has to run."""
