"""Stage 3: watches the float model run, and gives a recipe."""
