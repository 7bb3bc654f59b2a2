"""Stage 4: applies a recipe to a float graph, and fuses the result."""
