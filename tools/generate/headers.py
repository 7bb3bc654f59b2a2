"""The C++ headers that repeat what Python describes: dtypes, enums, limits and schemas."""

import re
import textwrap
from collections.abc import Iterable

from qops.ops.schema import NATIVE_SCHEMAS
from qops.spec import limits
from qops.spec.activations import ACTIVATION_NAMES, SCALABLE, SLOPE_RULE
from qops.spec.choices import ENUMS
from qops.spec.values import NATIVE_DTYPES
from tools.generate.sources import NOTICE, ROOT, camel_case, public_ops

_SOURCES = "qops/native/csrc"
# A kernel's entry point. Helpers of the same signature are `static`.
_KERNEL = re.compile(r"^void (\w+)\(const Context& \w+, const Args& \w+\) \{", re.MULTILINE)


def _header(purpose: str, *parts: str) -> str:
    top = f"// {purpose}\n// {NOTICE}\n// clang-format off\n#pragma once"
    return "\n\n".join([top, *parts]) + "\n"


def _braced(start: str, items: Iterable[object], end: str = ";") -> str:
    text = ", ".join(map(str, items))
    lines = textwrap.wrap(text, 98, break_on_hyphens=False)
    return f"{start} {{\n  " + "\n  ".join(lines) + f"\n}}{end}"


def _member(name: str) -> str:
    return "QOPS_" + name.upper().replace("-", "_")


def _quoted(names: Iterable[str]) -> list[str]:
    return [f'"{name}"' for name in names]


def _list_macro(name: str, entries: Iterable[str]) -> str:
    return " \\\n  ".join([f"#define {name}(X)", *(f"X({entry})" for entry in entries)])


def _dtypes() -> str:
    members = [_member(str(dtype).removeprefix("torch.")) for dtype in NATIVE_DTYPES]
    enum = _braced("typedef enum", [*members, "QOPS_OTHER_DTYPE"], " qops_dtype;")
    return _header("The types of a tensor's elements. Blobs hold these numbers.", enum)


def _entry_points(folder: str) -> list[str]:
    texts = (path.read_text(encoding="utf-8") for path in (ROOT / _SOURCES / folder).glob("*.cpp"))
    return sorted(name for text in texts for name in _KERNEL.findall(text))


def _kernels() -> str:
    numbers = {name: value for name, value in vars(limits).items() if name.isupper()}
    constants = [f"constexpr int64_t k{camel_case(name)} = {n};" for name, n in numbers.items()]
    return _header(
        "The enums and the limits of the kernels, and the list of those under kernels/.",
        "#include <cstdint>",
        *(_braced(f"enum qops_{enum}", map(_member, ENUMS[enum])) for enum in sorted(ENUMS)),
        "\n".join(["namespace qops {", *constants, "}  // namespace qops"]),
        _list_macro("QOPS_FOR_EACH_MOVEMENT", _entry_points("kernels")),
        _list_macro("QOPS_FOR_EACH_PRODUCT", _entry_points("kernels/products")),
    )


def _schema_entry(schema: str) -> str:
    name, _, rest = schema.partition("(")
    lines = textwrap.wrap(rest, 90, drop_whitespace=False, break_on_hyphens=False)
    return " \\\n    ".join([f"{name},", *_quoted(lines)])


def _ops() -> str:
    texts = "inline constexpr const char*"
    return _header(
        "The ops' schemas, and what the reader of a blob needs to check their arguments.",
        "#include <cstdint>\n#include <string_view>",
        _list_macro("QOPS_FOR_EACH_OP", map(_schema_entry, sorted(NATIVE_SCHEMAS))),
        "namespace qops {",
        *(
            _braced(f"{texts} k{camel_case(enum)}Names[] =", _quoted(ENUMS[enum]))
            for enum in sorted(ENUMS)
        ),
        _braced(
            "inline constexpr bool kIsScalable[] =",
            (str(name in SCALABLE).lower() for name in ACTIVATION_NAMES),
        ),
        f'{texts} kSlopeRule =\n  "{SLOPE_RULE}";',
        _braced("inline constexpr int64_t kElementSizes[] =", (t.itemsize for t in NATIVE_DTYPES)),
        _braced(
            "inline constexpr std::string_view kOpsWithoutFloatInputs[] =",
            _quoted(op.name for op in public_ops() if not op.reads_floats),
        ),
        "}  // namespace qops",
    )


def files() -> dict[str, str]:
    return {
        f"{_SOURCES}/include/qops_dtype.h": _dtypes(),
        f"{_SOURCES}/kernels/generated_kernels.h": _kernels(),
        f"{_SOURCES}/program/generated_ops.h": _ops(),
    }
