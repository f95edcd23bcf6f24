// 64-bit integers as two words, the low one first. They need no optional feature, and wrap as the host's do.

alias Int = vec2<u32>;

fn int_is_negative(a: Int) -> bool { return bitcast<i32>(a.y) < 0; }
fn int_is_zero(a: Int) -> bool { return (a.x | a.y) == 0u; }
fn unsigned_less(a: Int, b: Int) -> bool { return (a.y < b.y) | ((a.y == b.y) & (a.x < b.x)); }
fn int_less(a: Int, b: Int) -> bool { return unsigned_less(a ^ Int(0u, 0x80000000u), b ^ Int(0u, 0x80000000u)); }
fn negated_if(a: Int, negate: bool) -> Int { return select(a, neg_int(a), negate); }

fn add_int(a: Int, b: Int) -> Int { return a + b + Int(0u, u32(a.x + b.x < a.x)); }
fn sub_int(a: Int, b: Int) -> Int { return a - b - Int(0u, u32(a.x < b.x)); }
fn neg_int(a: Int) -> Int { return sub_int(Int(0u), a); }
fn abs_int(a: Int) -> Int { return negated_if(a, int_is_negative(a)); }
fn sign_int(a: Int) -> Int { return negated_if(Int(u32(!int_is_zero(a)), 0u), int_is_negative(a)); }
fn relu_int(a: Int) -> Int { return select(a, Int(0u), int_is_negative(a)); }
fn min_int(a: Int, b: Int) -> Int { return select(b, a, int_less(a, b)); }
fn max_int(a: Int, b: Int) -> Int { return select(a, b, int_less(a, b)); }
fn equal_int(a: Int, b: Int) -> Bool { return Bool(all(a == b)); }
fn less_int(a: Int, b: Int) -> Bool { return Bool(int_less(a, b)); }
fn less_or_equal_int(a: Int, b: Int) -> Bool { return Bool(!int_less(b, a)); }
fn byte_int(a: Int, at: Int) -> Int { return Int((select(a.x, a.y, at.x >= 4u) >> (at.x % 4u * 8u)) & 0xffu, 0u); }
fn is_nan_int(a: Int) -> Bool { return 0u; }
fn int_to_bool(a: Int) -> Bool { return Bool(!int_is_zero(a)); }

fn mul_int(a: Int, b: Int) -> Int {
    let low = vec2(a.x, b.x) & vec2(0xffffu);
    let high = vec2(a.x, b.x) >> vec2(16u);
    let first = high.x * low.y + ((low.x * low.y) >> 16u);
    let second = low.x * high.y + (first & 0xffffu);
    return Int(a.x * b.x, high.x * high.y + (first >> 16u) + (second >> 16u) + a.x * b.y + a.y * b.x);
}

// Towards zero. The caller reports a zero divisor.
fn div_int(a: Int, b: Int) -> Int {
    var quotient = abs_int(a);
    let divisor = abs_int(b);
    if (quotient.y | divisor.y) == 0u {
        quotient.x /= divisor.x;
    } else {
        var rest = Int(0u);
        for (var bit = 0u; bit < 64u; bit++) {
            rest = add_int(rest, rest) | Int(quotient.y >> 31u, 0u);
            let fits = !unsigned_less(rest, divisor);
            quotient = add_int(quotient, quotient) | Int(u32(fits), 0u);
            rest = select(rest, sub_int(rest, divisor), fits);
        }
    }
    return negated_if(quotient, int_is_negative(a ^ b));
}

fn rem_int(a: Int, b: Int) -> Int { return sub_int(a, mul_int(div_int(a, b), b)); }

fn mod_int(a: Int, b: Int) -> Int {
    let rest = rem_int(a, b);
    return select(rest, add_int(rest, b), !int_is_zero(rest) & int_is_negative(rest ^ b));
}

fn pow_int(base: Int, power: Int) -> Int {
    var result = Int(1u, 0u);
    var square = base;
    for (var bits = abs_int(power); !int_is_zero(bits); bits = Int((bits.x >> 1u) | (bits.y << 31u), bits.y >> 1u)) {
        result = select(result, mul_int(result, square), (bits.x & 1u) == 1u);
        square = mul_int(square, square);
    }
    return select(result, Int(0u), int_is_negative(power) & any(abs_int(base) != Int(1u, 0u)));
}

// Wraps into a narrower type, given its least value and its mask.
fn wrap_int(a: Int, least: i32, mask: u32) -> Int {
    let wrapped = ((a.x - bitcast<u32>(least)) & mask) + bitcast<u32>(least);
    return Int(wrapped, bitcast<u32>(bitcast<i32>(wrapped) >> 31u));
}

fn int_to_float(a: Int) -> f32 {
    let size = abs_int(a);
    let value = f32(size.y) * 4294967296.0 + f32(size.x);
    return select(value, -value, int_is_negative(a));
}

// Truncates, saturates, and takes NaN to 0.
fn float_to_int(x: f32) -> Int {
    let high = floor(abs(x) * 0x1p-32f);
    let exact = negated_if(Int(u32(abs(x) - high * 4294967296.0), u32(high)), is_negative(x));
    let extreme = select(Int(0xffffffffu, 0x7fffffffu), Int(0u, 0x80000000u), is_negative(x));
    return select(select(exact, extreme, magnitude_bits(x) >= 0x5f000000u), Int(0u), is_nan(x));
}

fn threefry_round(words: Int, rotation: u32) -> Int {
    let low = words.x + words.y;
    return Int(low, ((words.y << rotation) | (words.y >> (32u - rotation))) ^ low);
}

fn threefry_group(words: Int, by: vec4<u32>) -> Int {
    return threefry_round(threefry_round(threefry_round(threefry_round(words, by.x), by.y), by.z), by.w);
}

// 24 random bits: Threefry with 20 rounds, as the host computes it.
fn draw_int(key: Int, counter: Int) -> Int {
    let parity = key.x ^ key.y ^ 0x1bd11bdau;
    let odd = vec4(13u, 15u, 26u, 6u);
    let even = vec4(17u, 29u, 16u, 24u);
    var words = threefry_group(counter + key, odd) + Int(key.y, parity + 1u);
    words = threefry_group(words, even) + Int(parity, key.x + 2u);
    words = threefry_group(words, odd) + Int(key.x, key.y + 3u);
    words = threefry_group(words, even) + Int(key.y, parity + 4u);
    return Int((threefry_group(words, odd).x + parity) >> 8u, 0u);
}
