"""What decides that a program has gone wrong, and what happens then."""
