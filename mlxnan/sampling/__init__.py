"""Random draws, their tails and schedules, and `stop_gradient` paths."""
