"""From a live env to the spec that builds it again."""
