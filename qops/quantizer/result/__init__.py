"""Holds a function that pickles of earlier releases name."""
