"""The Python modules that only list things: the functions, the launchers and the configs."""

import re

from tools.generate.sources import (
    MODULES,
    NOTICE,
    ROOT,
    camel_case,
    functions,
    kernel_names,
    public_ops,
)


def _module(purpose: str, homes: dict[str, str], exported: list[str], body: str = "") -> str:
    imports = "".join(f"from {home} import {name}\n" for name, home in homes.items())
    return f'"""{purpose}\n\n{NOTICE}\n"""\n\n{imports}\n__all__ = {exported}\n{body}'


def _launcher_module(name: str) -> str:
    """Read as text, since the package cannot be imported while its list is out of date."""
    folder = ROOT / "qops" / "triton"
    paths = [
        path
        for path in (*folder.glob("*.py"), *folder.glob("*/__init__.py"))
        if re.search(rf"^def {name}\(", path.read_text(encoding="utf-8"), re.MULTILINE)
    ]
    if len(paths) != 1:
        raise LookupError(f"one module of qops/triton must define {name}, but {len(paths)} do")
    return ".".join(paths[0].relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def _configs() -> str:
    written = (ROOT / "partition" / "configs.py").read_text(encoding="utf-8")
    homes, names, body = {"QopsConfig": "partition.configs"}, [], ""
    for op in (op for op in public_ops() if op.delegated is not None):
        names.append(name := f"{camel_case(op.name)}Config")
        if f"\nclass {name}(" in written:
            homes[name] = "partition.configs"
            continue
        constant = op.name.upper()
        homes[constant] = functions()[op.name].__module__
        assert any(getattr(module, constant, None) is op for module in MODULES), constant
        purpose = f"Delegates whatever fuses into `qops.{op.name}`."
        body += f'\nclass {name}(QopsConfig):\n    """{purpose}"""\n\n    op = {constant}\n'
    return _module("A config for each op that the delegate runs.", homes, names, body)


def files() -> dict[str, str]:
    calls = {name: function.__module__ for name, function in functions().items()}
    launchers = {name: _launcher_module(name) for name in kernel_names()}
    kernels = "The Triton kernels. This module implements the `Kernels` protocol of each op."
    return {
        "qops/functions.py": _module("The ops, as users call them.", calls, [*calls]),
        "qops/triton/__init__.py": _module(kernels, launchers, [*launchers]),
        "partition/op_configs.py": _configs(),
    }
