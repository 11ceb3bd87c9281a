"""The only code that patches MLX. It turns the program's calls into graphs."""
