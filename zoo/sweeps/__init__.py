"""Many runs: sweeps over seeds, tuning, and the pools that carry them out."""
