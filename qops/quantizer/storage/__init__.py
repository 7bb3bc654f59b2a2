"""Serializes recipes, graphs and tensors, for `.qops` files, pickles and state dicts."""
