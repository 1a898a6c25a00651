"""From a spec to a live env, with the checks that SB3 lacks."""
