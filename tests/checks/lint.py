"""Finding what Metal would reject and g++ accepts: wrong address spaces, and banned constructs."""

import re
from pathlib import Path

SHIM = Path(__file__).with_name("shim.h")
BUFFER_SLOTS = 31

BANNED = {
    "a name that Metal or MLX's preamble takes": (
        r"\b(half|bfloat|kernel|vertex|fragment|Limits|ceildiv|elem_to_loc|log1p|hypot)\b"
    ),
    "a floating-point type or literal": r"\b(float|double)\b|\b\d+\.\d*",
    "a lambda": r"[=(,]\s*\[[^\]]*\]\s*[({]",
    "a cast that can change an address space": (
        r"\(\s*(const\s+|device\s+|constant\s+)*\w+\s*\*\s*\)|\b(reinterpret|const)_cast\b"
    ),
    "a pointer or reference without an address space": (
        r"(^|[(,;{])\s*(const\s+)?(u?int\w*|bool|auto)[*&]\s*\w"
    ),
    "a threadgroup pointer, which the shim cannot model": r"\bthreadgroup\s+\w+\s*[*&]",
    "a helper without the mlxnan_ prefix": r"\binline\s+\w+\s+(?!mlxnan_)\w+\(",
}


def text_problems(text):
    """Problems in the text that MLX generated for a kernel."""
    # MLX writes the signature itself, and may say `float` in it.
    code = re.sub(r"//.*|\[\[kernel\]\][^{]*", "", text)
    problems = [what for what, pattern in BANNED.items() if re.search(pattern, code, re.M)]
    if not text.isascii():
        problems.append("a character outside ASCII")
    if text.count("[[buffer(") > BUFFER_SLOTS:
        problems.append("too many buffers")
    return problems


def address_space_problems(text):
    """The errors that clang finds when `device` and `constant` are real address spaces."""
    from clang import cindex

    flags = ["-std=c++14", "-DCHECK_ADDRESS_SPACES", "-include", str(SHIM)]
    unit = cindex.Index.create().parse("kernel.cpp", flags, [("kernel.cpp", text)])
    return [d.spelling for d in unit.diagnostics if d.severity >= cindex.Diagnostic.Error]
