"""The report as immutable data, and its views. Nothing here runs MLX."""
