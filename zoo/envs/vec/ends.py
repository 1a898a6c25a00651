"""The layout of `ends`, the table in which compiled simulators report each env's last step. Kernels import it too."""

ENDING, FINAL_LENGTH, FINAL_RETURN, FINAL_OBSERVATION = range(4)
"""The columns. All but the first are written only when an episode ends."""
RUNNING, TERMINATED, TRUNCATED = range(3)
"""The values of the column ENDING."""
