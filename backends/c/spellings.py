"""How each elementwise op is written in C, on vectors."""

from kernelyard.backends.ir.dtypes import FLOATS, INTEGERS, ITEMSIZE

_ZERO = "(ky_{operand}){{0}}"
_NARROW = {"int8": 8, "uint8": 8, "int16": 16, "uint16": 16}


def _lanewise(function: str, arity: int = 2) -> str:
    arguments = ", ".join(f"{{{number}}}[lane]" for number in range(arity))
    return f"KY_LANEWISE(ky_{{type}}, {function}({arguments}))"


def _by_parts(operator: str) -> str:
    return f"ky_complex(ky_real({{0}}) {operator} ky_real({{1}}), ky_imaginary({{0}}) {operator} ky_imaginary({{1}}))"


def _compared(operator: str, a: str = "{0}", b: str = "{1}") -> str:
    return f"ky_compare({{bits}}, {a}, {operator}, {b})"


def _extreme(operator: str, function: str) -> dict[str, str]:
    return {
        "float32": f"ky_with_nans(ky_{function}({{1}}, {{0}}), {{1}})",
        "": f"((ky_{{type}})({{0}} {operator} {{1}}) & ({{0}} ^ {{1}})) ^ {{1}}",
        **dict.fromkeys(("int64", "uint64"), f"ky_select_{{type}}({_compared(operator)}, {{0}}, {{1}})"),
        "float": f"ky_select_{{type}}({_compared(operator)} | {_compared('!=', b='{0}')}, {{0}}, {{1}})",
    }


def _function(name: str) -> dict[str, str]:
    return {"float32": f"ky_{name}_float32({{0}})", "float64": _lanewise(f"__builtin_{name}", 1)}


def _by_family(floats: str, signed: str, unsigned: str) -> dict[str, str]:
    return {"float": floats, "int": _lanewise(f"ky_int_{signed}"), "uint": _lanewise(f"ky_uint_{unsigned}")}


def _division(floats: str, signed: str, unsigned: str) -> dict[str, str]:
    wide = f"ky_divide(ky_convert({{0}}, ky_int64), ky_convert({{1}}, ky_int64), ky_for_{signed})"
    return _by_family(floats, signed, unsigned) | dict.fromkeys(("int32", "int64"), f"ky_convert({wide}, ky_{{type}})")


# By the last operand's dtype, or else its family, or else "". {type} is the result's dtype.
SPELLINGS: dict[str, dict[str, str]] = {
    "Add": {"": "{0} + {1}", "complex": _by_parts("+")},
    "Sub": {"": "{0} - {1}", "complex": _by_parts("-")},
    "Mul": {"": "{0} * {1}", "complex": "ky_complex_mul({0}, {1})"},
    "Div": _division("{0} / {1}", "div", "div"),
    "FloorDiv": _division(_lanewise("ky_floor_div"), "floor_div", "div"),
    "Mod": _division(_lanewise("__builtin_fmod"), "mod", "mod"),
    "FloorMod": _division(_lanewise("ky_floor_mod"), "floor_mod", "mod"),
    "Pow": {**_by_family(_lanewise("__builtin_pow"), "pow", "pow"), "float32": "ky_pow_float32({0}, {1})"},
    "Maximum": _extreme(">", "larger"),
    "Minimum": _extreme("<", "smaller"),
    "Neg": {"": "-{0}", "complex": "{0} ^ 0x8000000080000000"},
    "Abs": {
        "float": "ky_abs_{type}({0})",
        "int": f"ky_select_{{type}}({_compared('<', b=_ZERO)}, -{{0}}, {{0}})",
        "uint": "{0}",
    },
    "Sqrt": _function("sqrt"),
    "Rsqrt": {dtype: f"1.f / {root}" for dtype, root in _function("sqrt").items()},
    "Reciprocal": {"": "1.f / {0}"},
    "Exp": _function("exp"),
    "Log": _function("log"),
    "Tanh": _function("tanh"),
    "Expm1": _function("expm1"),
    "Erf": _function("erf"),
    "Sin": _function("sin"),
    "Cos": _function("cos"),
    "Asin": _function("asin"),
    "ACos": _function("acos"),
    "Asinh": _function("asinh"),
    "Acosh": _function("acosh"),
    "Atan2": {"float32": "ky_atan2_float32({0}, {1})", "float64": _lanewise("__builtin_atan2")},
    "Floor": _function("floor"),
    "Round": _function("rint"),
    "Greater": {"": _compared(">")},
    "GreaterEqual": {"": _compared(">=")},
    "Less": {"": _compared("<")},
    "LessEqual": {"": _compared("<=")},
    "Equal": {"": _compared("==")},
    "NotEqual": {"": _compared("!=")},
    "IsInf": {"": _compared("==", "ky_abs_{operand}({0})", "ky_splat_{operand}(KY_INFINITY)")},
    "IsNan": {"": _compared("!=", b="{0}")},
    "LogicalAnd": {"": "{0} & {1}"},
    "LogicalOr": {"": "{0} | {1}"},
    "LogicalNot": {"": "~{0}"},
    "BitwiseAnd": {"": "{0} & {1}"},
    "BitwiseOr": {"": "{0} | {1}"},
    "BitwiseXor": {"": "{0} ^ {1}"},
    "ShiftLeft": {"": "ky_shift({type}, {bits}, {0}, <<, {1}, (ky_{type}){{0}})"},
    "ShiftRight": {
        "int": "ky_shift({type}, {bits}, {0}, >>, {1}, {0} >> ({bits} - 1))",
        "uint": "ky_shift({type}, {bits}, {0}, >>, {1}, (ky_{type}){{0}})",
    },
    "Complex": {"": "ky_complex({0}, {1})"},
    "CReal": {"": "ky_real({0})"},
    "CImag": {"": "ky_imaginary({0})"},
    "Select": {"": "ky_select_{type}({0}, {1}, {2})"},
    "BitCast": {"": "(ky_{type}){0}"},
    "to_float16": {"": "ky_round_{operand}({0})"},
    "to_bfloat16": {"": "ky_round_bfloat16({0})"},
}


_BOUNDS = {"Maximum": "ky_larger({1}, {0})", "Minimum": "ky_smaller({1}, {0})"}
"""Where the second operand is known not to be NaN."""


def _bits(dtype: str) -> int:
    """Of each lane in a register."""
    return 32 if dtype == "bool" else 8 * ITEMSIZE[dtype]


def _cast(name: str, source: str, target: str) -> str:
    if target == "bool":
        return _compared("!=", b=_ZERO).format(name, bits=_bits(source), operand=source)
    if source == "bool":
        source, name = "int32", f"({name} & 1)"
    if source in FLOATS and target in ("int32", "int64", "uint64"):
        return f"ky_to_{target}({name})"
    if source in FLOATS and target in INTEGERS:
        source = "int64" if target == "uint32" else "int32"
        name = f"ky_to_{source}({name})"
    if source in ("uint32", "int64", "uint64") and target in _NARROW:
        source, name = "int32", f"ky_convert({name}, ky_int32)"
    if source == "int32" and target in _NARROW:
        return f"ky_narrowed({name}, {_NARROW[target]}, {target})"
    if source in _NARROW and target not in _NARROW:
        return f"ky_from_{source.rstrip('168')}({name}, {_NARROW[source]}, {target})"
    return f"ky_convert({name}, ky_{target})"


def spell(op: str, names: list[str], operand: str, result: str, scalar: bool = False) -> str:
    """The expression for `op` on variables, the last of dtype `operand`, and perhaps a bound `scalar`."""
    if scalar and operand == "float32" and op in _BOUNDS:
        return _BOUNDS[op].format(*names)
    if op == "Cast":
        return names[0] if operand == result else _cast(names[0], operand, result)
    row = SPELLINGS[op]
    template = row.get(operand) or row.get(operand.rstrip("0123456789")) or row[""]
    return template.format(*names, type=result, operand=operand, bits=_bits(operand))
