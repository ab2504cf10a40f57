"""torch's element types, by name."""

from typing import NamedTuple


class Dtype(NamedTuple):
    size: int
    code: str = ""  # For `struct` and numpy, if they know the type.
    storage: str = ""  # The class by which `torch.save` names it.
    not_finite: int = 0  # For floats: the lowest bit pattern that is an infinity or a NaN.


DTYPES = {
    "float64": Dtype(8, "d", "Double", 0x7FF0 << 48),
    "float32": Dtype(4, "f", "Float", 0x7F80_0000),
    "float16": Dtype(2, "e", "Half", 0x7C00),
    "bfloat16": Dtype(2, "", "BFloat16", 0x7F80),
    "float8_e4m3fn": Dtype(1, not_finite=0x7F),
    "float8_e5m2": Dtype(1, not_finite=0x7C),
    "int64": Dtype(8, "q", "Long"),
    "int32": Dtype(4, "i", "Int"),
    "int16": Dtype(2, "h", "Short"),
    "int8": Dtype(1, "b", "Char"),
    "uint64": Dtype(8, "Q"),
    "uint32": Dtype(4, "I"),
    "uint16": Dtype(2, "H"),
    "uint8": Dtype(1, "B", "Byte"),
    "bool": Dtype(1, "?", "Bool"),
    "complex32": Dtype(4),
    "complex64": Dtype(8, "", "ComplexFloat"),
    "complex128": Dtype(16, "", "ComplexDouble"),
    "float8_e4m3fnuz": Dtype(1),
    "float8_e5m2fnuz": Dtype(1),
    "float8_e8m0fnu": Dtype(1),
    "float4_e2m1fn_x2": Dtype(1),
}
BY_STORAGE = {f"torch.{d.storage}Storage": name for name, d in DTYPES.items() if d.storage}
