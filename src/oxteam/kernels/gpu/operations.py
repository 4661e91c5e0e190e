"""Each operation in WGSL. A template has a {} for each argument."""

from oxteam.kernels.ir import Type

LEAST_INT = "(-2147483647i - 1i)"

_SYMBOLS = {"add": "+", "offset": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
_SYMBOLS |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_BUILT_IN = ("abs", "min", "max", "sqrt", "floor", "ceil", "trunc", "exp", "exp2", "log2", "asin", "acos", "atan")
_CUSTOM_BINARY = ("div", "floordiv", "mod", "pow", "atan2", "fmod", "hypot", "copysign")
_CUSTOM_UNARY = ("cbrt", "expm1", "log1p", "erf", "sin", "cos")

_TEMPLATES = {
    **{name: f"{{}} {symbol} {{}}" for name, symbol in _SYMBOLS.items()},
    **{name: f"{name}({{}}{', {}' * (name in ('min', 'max'))})" for name in (*_BUILT_IN, "log")},
    **{name: f"py_{name}({{}}, {{}})" for name in _CUSTOM_BINARY},
    **{name: f"py_{name}({{}})" for name in _CUSTOM_UNARY},
    **dict.fromkeys(("copy", "within", "narrow", "unsigned32"), "{}"),
    "select": "select({2}, {1}, {0})",
    "not": "!{}",
    "neg": "-{}",
    "shl": "{} << u32(min({}, 31i))",
    "shr": "{} >> u32(min({}, 31i))",
    **{f"{name}{bits}": f"{{}} {_SYMBOLS[name]} {{}}" for name in ("add", "sub", "mul") for bits in (32, 64)},
    "shl32": "{} << (u32({}) & 31u)",
    "shl64": "{} << u32(min({} & 63i, 31i))",
    "lshr32": "bitcast<i32>(bitcast<u32>({}) >> (u32({}) & 31u))",
    "udiv32": "bitcast<i32>(bitcast<u32>({}) / bitcast<u32>({}))",
    "to_float": "f32({})",
    "to_int": "i32({})",
    "rint": "round({})",
    "isnan": "magnitude({}) > 0x7f800000u",
    "isinf": "magnitude({}) == 0x7f800000u",
    "log10": "log2({}) * 0.30102999566",
    "tan": "py_sin({0}) / py_cos({0})",
    "erfc": "1.0 - py_erf({})",
    "sinh": "select(0.5 * (py_expm1({0}) - py_expm1(-{0})), py_copysign(half_exp({0}), {0}), abs({0}) > 80.0)",
    "cosh": "select(cosh({0}), half_exp({0}), abs({0}) > 80.0)",
    "acosh": "select(acosh({0}), log({0}) + 0.69314718, {0} > 1e9)",
    "tanh": "py_copysign(py_expm1(-2.0 * abs({0})) / (2.0 + py_expm1(-2.0 * abs({0}))), {0})",
    "asinh": "py_asinh({})",
    "atanh": "0.5 * (py_log1p({0}) - py_log1p(-{0}))",
}

# Whether the result, which follows the arguments, has overflowed. A wrapped product is off by 2**32 or more.
_OVERFLOWS = {
    "add": "(({0} ^ {2}) & ({1} ^ {2})) < 0i",
    "sub": "(({0} ^ {1}) & ({0} ^ {2})) < 0i",
    "mul": "abs(f32({0}) * f32({1}) - f32({2})) > 1e9",
    "neg": f"{{0}} == {LEAST_INT}",
    "abs": f"{{0}} == {LEAST_INT}",
    "floordiv": f"{{0}} == {LEAST_INT} && {{1}} == -1i",
    "shl": "({2} >> u32(min({1}, 31i))) != {0} || ({1} > 31i && {0} != 0i)",
    "unsigned32": "{0} < 0i",
    "to_int": "!({0} >= -2147483648.0 && {0} < 2147483648.0)",
}

# Functions with Python's meaning. GPUs disagree on signed division, pow of negative numbers, and large angles.
FUNCTIONS = """
fn magnitude(x: f32) -> u32 { return bitcast<u32>(x) & 0x7fffffffu; }
fn special(bits: u32) -> f32 { return bitcast<f32>(bits | (words[0].x >> 31u)); }
fn py_div(x: f32, y: f32) -> f32 { // GPUs multiply by 1 / y, which must not be subnormal
  let scale = select(1.0, 0.25, abs(y) > 8e37);
  return (x * scale) / (y * scale);
}
fn py_floordiv(a: i32, b: i32) -> i32 {
  let n = bitcast<u32>(abs(a)); let d = bitcast<u32>(abs(b)); let q = n / d;
  return bitcast<i32>(select(q, 0u - q - u32(q * d != n), (a ^ b) < 0i));
}
fn py_mod(a: i32, b: i32) -> i32 { return a - py_floordiv(a, b) * b; }
fn py_copysign(x: f32, y: f32) -> f32 { return bitcast<f32>(magnitude(x) | (bitcast<u32>(y) & 0x80000000u)); }
fn py_fmod(x: f32, y: f32) -> f32 {
  let n = abs(x); let d = abs(y);
  if (n < d) { return x; }
  let q = floor(py_div(n, d));
  if (q > 8388608.0 && d != 0.0) { atomicStore(&out.out_of_range, 1u); }
  let upper = bitcast<f32>(bitcast<u32>(d) & 0xfffff000u); // so that the products are exact, up to q = 4096
  var rest = (n - q * upper) - q * (d - upper);
  if (rest < 0.0) { rest += d; } else if (rest >= d) { rest -= d; }
  return py_copysign(rest, x);
}
fn py_pow(x: f32, y: f32) -> f32 {
  if (y == 0.0 || x == 1.0) { return 1.0; }
  if (x == 0.0) { return select(special(0x7f800000u), 0.0, y > 0.0); }
  if (x < 0.0 && y != floor(y)) { return special(0x7fc00000u); }
  return select(1.0, -1.0, x < 0.0 && fract(0.5 * y) != 0.0) * pow(abs(x), y);
}
fn py_atan2(y: f32, x: f32) -> f32 {
  if (y == 0.0) { return py_copysign(select(0.0, 3.14159265, bitcast<i32>(x) < 0i), y); }
  return select(atan2(y, x), py_copysign(1.57079633, y), x == 0.0);
}
fn py_hypot(x: f32, y: f32) -> f32 {
  let large = max(abs(x), abs(y)); let ratio = min(abs(x), abs(y)) / large;
  return select(large * sqrt(1.0 + ratio * ratio), large, large == 0.0 || magnitude(large) == 0x7f800000u);
}
fn py_cbrt(x: f32) -> f32 { return py_copysign(py_pow(abs(x), 1.0 / 3.0), x); }
fn py_expm1(x: f32) -> f32 {
  return select(exp(x) - 1.0, x * (1.0 + x * (0.5 + x * (1.0 / 6.0 + x / 24.0))), abs(x) < 0.05);
}
fn py_log1p(x: f32) -> f32 {
  return select(log(1.0 + x), x * (1.0 - x * (0.5 - x * (1.0 / 3.0 - x / 4.0))), abs(x) < 0.03);
}
fn half_exp(x: f32) -> f32 { return exp(abs(x) - 0.69314718); }
fn py_asinh(x: f32) -> f32 {
  let a = abs(x);
  return py_copysign(select(py_log1p(a + a * a / (1.0 + sqrt(1.0 + a * a))), log(a) + 0.69314718, a > 1e9), x);
}
fn py_erf(x: f32) -> f32 { // Abramowitz and Stegun, 7.1.26
  let t = 1.0 / (1.0 + 0.3275911 * abs(x));
  let series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
  return py_copysign(1.0 - series * exp(-x * x), x);
}
fn sine(x: f32, quarters: i32) -> f32 {
  if (abs(x) > 1e5) { atomicStore(&out.out_of_range, 1u); }
  let turns = round(x * 0.63661977);
  let r = ((x - turns * 1.5703125) - turns * 4.837512969970703e-4) - turns * 7.5497899549e-8;
  let s = r * r; let quarter = i32(turns) + quarters;
  let odd = r * (1.0 + s * (-1.0 / 6.0 + s * (1.0 / 120.0 + s * (-1.0 / 5040.0 + s / 362880.0))));
  let even = 1.0 + s * (-0.5 + s * (1.0 / 24.0 + s * (-1.0 / 720.0 + s / 40320.0)));
  return select(odd, even, (quarter & 1i) != 0i) * select(1.0, -1.0, (quarter & 2i) != 0i);
}
fn py_sin(x: f32) -> f32 { return sine(x, 0i); }
fn py_cos(x: f32) -> f32 { return sine(x, 1i); }
"""


def template_of(op: str, result: Type) -> str | None:
    return "{} != {}" if (op, result) == ("xor", "bool") else _TEMPLATES.get(op)


def overflow_test(op: str) -> str:
    return _OVERFLOWS[op.removesuffix("64")]
