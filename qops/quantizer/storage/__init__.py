"""Recipes, graphs and tensors as bytes."""
