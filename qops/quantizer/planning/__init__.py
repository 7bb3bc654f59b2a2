"""Stage 2: decides which values of a graph are rounded."""
