"""Counts and ranges for every array of a tree, a file or a folder."""
