"""Converts data stored in formats 1 and 2 into recipes. Only loading and training import it."""
