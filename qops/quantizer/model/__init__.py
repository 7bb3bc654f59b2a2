"""Puts a recipe into the user's modules, and saves and loads those."""
