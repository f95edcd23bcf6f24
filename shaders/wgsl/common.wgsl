// What every kernel starts with: its parameters.
//
// Sizes and positions reach a kernel as data, so one kernel serves many shapes.

struct Params {
{% for field in fields %}
    {{ field }}: u32,
{% endfor %}
    // Scalar operands, then the views that `walk` reads.
    @align(16) words: array<vec4<u32>, 120>,
}

@group(0) @binding(0) var<uniform> p: Params;

fn float_from_words(words: vec2<u32>) -> f32 { return bitcast<f32>(words.x); }
fn int_from_words(words: vec2<u32>) -> Int { return words; }
fn bool_from_words(words: vec2<u32>) -> Bool { return words.x; }

// A dispatch may have too many workgroups for one dimension.
fn linear_group(id: vec3<u32>, count: vec3<u32>) -> u32 {
    return id.y * count.x + id.x;
}
