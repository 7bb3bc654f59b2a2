"""A frozen copy of the planner of formats 1 and 2, which decides what is quantized.

Their state dicts hold no graph, so loading one must make exactly the same decisions again.
"""
