"""One file for each kind of op. Importing a file registers its patterns.

Of two patterns for one op and stage the earlier goes first, as `dynamic` must before `gemm`.
"""

import importlib
import pkgutil

for _module in sorted(each.name for each in pkgutil.iter_modules(__path__)):
    importlib.import_module(f"{__name__}.{_module}")
