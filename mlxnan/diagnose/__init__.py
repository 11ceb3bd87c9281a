"""From a graph and its bad results to the origin, the cause and tried fixes."""
