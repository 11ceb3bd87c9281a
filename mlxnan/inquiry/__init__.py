"""The order of a diagnosis: from a window or a capture to its report."""
