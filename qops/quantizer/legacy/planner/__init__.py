"""The decisions of versions 1 and 2, frozen, since their state dicts hold no graph."""
