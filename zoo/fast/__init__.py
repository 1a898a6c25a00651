"""The fast engine: compiled updates, rollouts and sampling."""
