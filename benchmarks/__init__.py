"""Speed and learning comparisons with stock SB3, SBX and rl_games. See docs/performance.md."""
