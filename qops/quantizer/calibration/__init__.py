"""Stage 3 of `quantize`: observes the float model as it runs, and fits a recipe."""
