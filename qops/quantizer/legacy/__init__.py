"""Turns what earlier releases stored into recipes. Only loading and training import it."""
