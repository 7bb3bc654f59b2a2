"""Keeps the import path `result.pickling.restore`, which pickles of formats 1 and 2 name."""
