// The equations of one unit of a recurrent layer. `given` is the input's product and `past` the hidden state's, each
// with its bias, in ONNX's order of gates.

@group(0) @binding(5) var<storage, read_write> y: array<f32>;

{% for functions in cell.activations %}
fn activate{{ loop.index0 }}(direction: u32, x: f32) -> f32 {
{% if functions[0] != functions[-1] %}
    if direction == 1u {
        return {{ functions[-1] }};
    }
{% endif %}
    return {{ functions[0] }};
}
{% endfor %}

fn bounded(x: f32) -> f32 {
    return {{ "keep_nan(clamp(x, -" ~ cell.clip ~ ", " ~ cell.clip ~ "), x)" if cell.clip else "x" }};
}

fn gate(direction: u32, sum: f32) -> f32 {
    return activate0(direction, bounded(sum));
}

{% if cell.stage in ["Gru", "GruCandidate"] %}
fn blend(direction: u32, update: f32, candidate: f32, h: f32) -> f32 {
    return (1.0 - update) * activate1(direction, bounded(candidate)) + update * h;
}
{% endif %}

// The new hidden and cell states.
fn advance(direction: u32, given: vec4<f32>, past: vec4<f32>, peepholes: vec4<f32>, h: f32, c: f32) -> vec2<f32> {
    let both = given + past;
{% if cell.stage == "Gru" %}
    return vec2(blend(direction, gate(direction, both.x), given.z + gate(direction, both.y) * past.z, h), 0.0);
{% elif cell.stage in ["Lstm", "LstmUnprojected"] %}
    let input = gate(direction, both.x{{ " + peepholes.x * c" if cell.peepholes }});
{% if cell.input_forget %}
    let forget = 1.0 - input;
{% else %}
    let forget = gate(direction, both.z{{ " + peepholes.z * c" if cell.peepholes }});
{% endif %}
    let next = forget * c + input * activate1(direction, bounded(both.w));
    return vec2(gate(direction, both.y{{ " + peepholes.y * next" if cell.peepholes }}) * activate2(direction, next), next);
{% else %}
    return vec2(gate(direction, both.x), 0.0);
{% endif %}
}

fn write_output(direction: u32, rank: u32, step: u32, length: u32, unit: u32, h: f32) {
    let time = select(step, length - 1u - step, direction >= p.first_reversed);
    y[tables[p.output_starts + rank] + time * p.time_stride + direction * p.width + unit] = h;
}
