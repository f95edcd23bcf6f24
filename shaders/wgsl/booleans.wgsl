// Booleans as one word, 0 or 1, since a buffer cannot hold WGSL's own.

alias Bool = u32;

fn and_bool(a: Bool, b: Bool) -> Bool { return a & b; }
fn or_bool(a: Bool, b: Bool) -> Bool { return a | b; }
fn xor_bool(a: Bool, b: Bool) -> Bool { return a ^ b; }
fn not_bool(a: Bool) -> Bool { return a ^ 1u; }
fn equal_bool(a: Bool, b: Bool) -> Bool { return Bool(a == b); }
fn add_bool(a: Bool, b: Bool) -> Bool { return a | b; }
fn max_bool(a: Bool, b: Bool) -> Bool { return a | b; }
fn mul_bool(a: Bool, b: Bool) -> Bool { return a & b; }
fn min_bool(a: Bool, b: Bool) -> Bool { return a & b; }
fn bool_to_float(a: Bool) -> f32 { return f32(a); }
fn bool_to_int(a: Bool) -> Int { return Int(a, 0u); }
