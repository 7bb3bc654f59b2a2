"""Stage 1: traces a module's float code, if a graph can stand for it."""
