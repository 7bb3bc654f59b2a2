"""One file for each kind of op. Importing a file registers its patterns.

Files are imported in alphabetical order, and within a stage the pattern that was registered first
is tried first. `dynamic` relies on that to see a `linear` before `gemm` does.
"""

import importlib
import pkgutil

for _module in sorted(each.name for each in pkgutil.iter_modules(__path__)):
    importlib.import_module(f"{__name__}.{_module}")
