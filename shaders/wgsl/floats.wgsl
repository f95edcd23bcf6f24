// IEEE 754 behaviour for the cases that WGSL leaves to the driver. NaN is always tested by its bits, and values
// are masked with `select`: drivers fold `x != x` away and disagree on `max(0, NaN)`.

alias Float = f32;

fn magnitude_bits(x: f32) -> u32 { return bitcast<u32>(x) & 0x7fffffffu; }
fn is_nan(x: f32) -> bool { return magnitude_bits(x) > 0x7f800000u; }
fn is_finite(x: f32) -> bool { return magnitude_bits(x) < 0x7f800000u; }
fn is_negative(x: f32) -> bool { return bitcast<i32>(x) < 0; }
// Functions, because a constant expression may not be infinite.
fn from_bits(bits: u32) -> f32 { return bitcast<f32>(bits); }
fn infinity() -> f32 { return from_bits(0x7f800000u); }
fn nan() -> f32 { return from_bits(0x7fc00000u); }
fn with_sign(x: f32, like: f32) -> f32 { return from_bits(magnitude_bits(x) | (bitcast<u32>(like) & 0x80000000u)); }
fn keep_nan(result: f32, x: f32) -> f32 { return select(result, x, is_nan(x)); }
fn ordered(a: f32, b: f32) -> bool { return max(magnitude_bits(a), magnitude_bits(b)) <= 0x7f800000u; }

fn add_float(a: f32, b: f32) -> f32 { return a + b; }
fn sub_float(a: f32, b: f32) -> f32 { return a - b; }
fn mul_float(a: f32, b: f32) -> f32 { return a * b; }
fn min_float(a: f32, b: f32) -> f32 { return keep_nan(keep_nan(min(a, b), a), b); }
fn max_float(a: f32, b: f32) -> f32 { return keep_nan(keep_nan(max(a, b), a), b); }
fn equal_float(a: f32, b: f32) -> Bool { return Bool(ordered(a, b) & (a == b)); }
fn less_float(a: f32, b: f32) -> Bool { return Bool(ordered(a, b) & (a < b)); }
fn less_or_equal_float(a: f32, b: f32) -> Bool { return Bool(ordered(a, b) & (a <= b)); }
fn is_nan_float(x: f32) -> Bool { return Bool(is_nan(x)); }
fn float_to_bool(x: f32) -> Bool { return Bool(magnitude_bits(x) != 0u); }

fn neg_float(x: f32) -> f32 { return -x; }
fn abs_float(x: f32) -> f32 { return abs(x); }
fn sign_float(x: f32) -> f32 { return keep_nan(sign(x), x); }
fn relu_float(x: f32) -> f32 { return keep_nan(max(x, 0.0), x); }
fn floor_float(x: f32) -> f32 { return floor(x); }
fn ceil_float(x: f32) -> f32 { return ceil(x); }
fn round_float(x: f32) -> f32 { return round(x); }
fn sqrt_float(x: f32) -> f32 { return select(sqrt(x), nan(), x < 0.0); }
fn exp_float(x: f32) -> f32 { return keep_nan(select(select(exp(x), infinity(), x > 88.73), 0.0, x < -104.0), x); }
fn sigmoid_float(x: f32) -> f32 { return keep_nan(select(1.0 / (1.0 + exp(-max(x, -87.0))), 0.0, x < -87.0), x); }

// WGSL lets a division be off by 2.5 units in the last place.
fn rough_reciprocal(x: f32) -> f32 { return 1.0 / x; }
fn exponent_bits(x: f32) -> u32 { return magnitude_bits(x) >> 23u; }
fn is_normal(x: f32) -> bool { return exponent_bits(x) - 1u < 254u; }
fn mantissa(x: f32) -> u32 { return (bitcast<u32>(x) & 0x7fffffu) | 0x800000u; }

// Correctly rounded, so that `floor(41.0 / 41.0)` is 1 where the hardware multiplies by a
// reciprocal. The estimate is mended by its remainder, in integers, which fast math leaves alone.
fn div_float(a: f32, b: f32) -> f32 {
    let divisor = mantissa(b);
    let doubled = u32(mantissa(a) < divisor);
    let dividend = mantissa(a) << doubled;
    let inverse = rough_reciprocal(f32(divisor));
    let estimate = u32(f32(dividend) * inverse * 8388608.0);
    // Both terms wrap, but their difference is small.
    let first_rest = bitcast<i32>((dividend << 23u) - estimate * divisor);
    let correction = i32(round(f32(first_rest) * inverse));
    let twice_rest = 2 * (first_rest - correction * i32(divisor));
    let rounding = i32(twice_rest > i32(divisor)) - i32(twice_rest < -i32(divisor));
    let quotient = u32(i32(estimate) + correction + rounding);

    let exponent = i32(exponent_bits(a)) - i32(exponent_bits(b)) + 127 - i32(doubled);
    let bits = select((u32(exponent - 1) << 23u) + quotient, 0x7f800000u, exponent > 254);
    let exact = from_bits(bits | ((bitcast<u32>(a) ^ bitcast<u32>(b)) & 0x80000000u));
    // The reciprocal of a huge number may be 0, which would make NaN of an infinity.
    let special = a / select(b, with_sign(1.0, b), !is_finite(a) & is_finite(b));
    return select(special, exact, is_normal(a) & is_normal(b) & (exponent > 0));
}

fn log_float(x: f32) -> f32 {
    let positive = select(log(x), x, !is_finite(x));
    return select(select(positive, nan(), x < 0.0), -infinity(), magnitude_bits(x) == 0u);
}

// The built-in overflows to NaN on some drivers, and loses its relative accuracy near 0 on others.
fn tanh_float(x: f32) -> f32 {
    let square = x * x;
    let series = x + x * square * (square * (2.0 / 15.0) - 1.0 / 3.0);
    return keep_nan(select(1.0 - 2.0 / (exp(2.0 * clamp(x, -15.0, 15.0)) + 1.0), series, abs(x) < 0.08), x);
}

fn softplus_float(x: f32) -> f32 {
    let small = exp_float(-abs(x));
    return relu_float(x) + select(log(1.0 + small), small * (1.0 - small * (0.5 - small / 3.0)), small < 0.01);
}

// Abramowitz and Stegun's formula 7.1.26, good to 1.5e-7. Near 0 that is too coarse, and the
// Taylor series takes over.
fn erf_float(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.3275911 * min(abs(x), 10.0));
    let series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    let square = x * x;
    let near_zero = 1.1283792 * x * (1.0 - square * (1.0 / 3.0 - square * (0.1 - square / 42.0)));
    return keep_nan(select(with_sign(1.0 - series * exp_float(-square), x), near_zero, abs(x) < 0.25), x);
}

// An angle as whole quarter turns and a rest of at most an eighth of a turn.
struct Angle {
    quarters: u32,
    rest: f32,
}

// Payne and Hanek's reduction of `abs(x)`, which is accurate for every finite angle. The mantissa
// is multiplied by those 96 bits of 1 / (2 pi) that give neither whole turns nor too little.
fn reduced_angle(x: f32) -> Angle {
    let skipped = max(exponent_bits(x), 118u) - 118u;
    var words = vec4(0u, 0x28be60dbu, 0x9391054au, 0x7f09d5f4u);
    words = select(words, vec4(words.yzw, 0x7d4d3770u), skipped >= 32u);
    words = select(words, vec4(words.yzw, 0x36d8a566u), skipped >= 64u);
    words = select(words, vec4(words.yzw, 0x4f10e410u), skipped >= 96u);
    words = select(words, vec4(words.yzw, 0x7f9458eau), skipped >= 128u);
    let shift = vec3(skipped % 32u);
    let window = (words.xyz << shift) | ((words.yzw >> vec3(1u)) >> (31u - shift));

    // The fraction of a turn, in units of 2^-64.
    let factor = Int(mantissa(x), 0u);
    let carry = mul_int(factor, Int(window.z, 0u)).y;
    let fraction = add_int(mul_int(factor, window.yx), Int(carry, 0u));
    let quarters = (fraction.y + 0x20000000u) >> 30u;
    let rest = int_to_float(fraction - Int(0u, quarters << 30u)) * 3.4061215800865545e-19;
    let is_small = abs(x) < 0.75;
    return Angle(select(quarters, 0u, is_small), select(rest, abs(x), is_small));
}

// By Taylor's series, because the built-ins promise only 11 bits.
fn sine(quarters: u32, rest: f32) -> f32 {
    let s = rest * rest;
    let odd = rest + rest * s * (-1.0 / 6.0 + s * (1.0 / 120.0 + s * (-1.0 / 5040.0 + s * (1.0 / 362880.0))));
    let even = 1.0 + s * (-0.5 + s * (1.0 / 24.0 + s * (-1.0 / 720.0 + s * (1.0 / 40320.0))));
    let size = select(odd, even, (quarters & 1u) == 1u);
    return select(size, -size, (quarters & 2u) == 2u);
}

fn sin_float(x: f32) -> f32 {
    let angle = reduced_angle(x);
    return select(nan(), sine(angle.quarters + 2u * u32(is_negative(x)), angle.rest), is_finite(x));
}

fn cos_float(x: f32) -> f32 {
    let angle = reduced_angle(x);
    return select(nan(), sine(angle.quarters + 1u, angle.rest), is_finite(x));
}

// The built-in promises only 4,096 units in the last place. The angle is measured from the nearest
// eighth of a turn, where Taylor's series is short.
fn atan_float(x: f32) -> f32 {
    let size = min(abs(x), 1e30);
    let is_steep = size > 2.4142137;
    let is_flat = size < 0.41421357;
    let start = select(select(0.7853981634, 0.0, is_flat), 1.5707963268, is_steep);
    let rest = select(select((size - 1.0) / (size + 1.0), size, is_flat), -1.0 / size, is_steep);
    let s = rest * rest;
    let tail = 1.0 / 9.0 - s * (1.0 / 11.0 - s * (1.0 / 13.0 - s * (1.0 / 15.0 - s / 17.0)));
    let series = rest - rest * s * (1.0 / 3.0 - s * (0.2 - s * (1.0 / 7.0 - s * tail)));
    return keep_nan(with_sign(start + series, x), x);
}

fn pow_float(base: f32, power: f32) -> f32 {
    if (power == 0.0 && !is_nan(power)) || (base == 1.0 && !is_nan(base)) {
        return 1.0;
    }
    let whole = floor(power) == power;
    if whole && abs(power) <= 64.0 && !is_nan(power) {
        // Exact wherever the result is, and right for a negative base.
        var result = 1.0;
        var square = base;
        for (var bits = u32(abs(power)); bits > 0u; bits >>= 1u) {
            result = select(result, result * square, (bits & 1u) == 1u);
            square *= square;
        }
        return select(result, div_float(1.0, result), power < 0.0);
    }
    let size = select(exp_float(power * log_float(abs(base))), 1.0, abs(base) == 1.0);
    let signed = select(size, with_sign(size, base), whole && floor(power * 0.5) != power * 0.5);
    return select(signed, nan(), !ordered(base, power) || (base < 0.0 && is_finite(base) && !whole));
}

// C's fmod, exactly: long division of the mantissas.
fn rem_float(a: f32, b: f32) -> f32 {
    let bits = vec2(magnitude_bits(a), magnitude_bits(b));
    if !is_finite(a) || is_nan(b) || bits.y == 0u {
        return nan();
    }
    if bits.x < bits.y {
        return a;
    }
    let exponents = max(bits >> vec2(23u), vec2(1u));
    let mantissas = bits - ((exponents - 1u) << vec2(23u));
    var rest = mantissas.x % mantissas.y;
    for (var shift = exponents.x - exponents.y; shift > 0u; shift -= min(shift, 8u)) {
        rest = (rest << min(shift, 8u)) % mantissas.y;
    }
    return with_sign(f32(rest) * 1.1920928955078125e-7 * from_bits(exponents.y << 23u), a);
}

fn mod_float(a: f32, b: f32) -> f32 {
    let rest = rem_float(a, b);
    let shifted = select(rest, rest + b, is_negative(rest) != is_negative(b));
    return select(shifted, with_sign(0.0, b), magnitude_bits(rest) == 0u);
}

// Rounds to the nearest float16. Drivers remove a conversion there and back.
fn round_to_half(x: f32) -> f32 {
    let bits = magnitude_bits(x);
    let normal = from_bits((bits + 0xfffu + ((bits >> 13u) & 1u)) & 0xffffe000u);
    let rounded = select(normal, round(abs(x) * 16777216.0) * 0x1p-24f, bits < 0x38800000u);
    return keep_nan(with_sign(select(rounded, infinity(), bits >= 0x477ff000u), x), x);
}

fn round_to_bfloat_float(x: f32) -> f32 {
    let bits = bitcast<u32>(x);
    return keep_nan(from_bits((bits + 0x7fffu + ((bits >> 16u) & 1u)) & 0xffff0000u), x);
}
