"""A failing evaluation on disk. docs/captures.md defines the format."""
