"""Our own VecEnvs, and what a run adds to any VecEnv."""
