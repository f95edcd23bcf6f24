// Packed weights. Four columns, or the gates of one unit, make a group; eight groups make a panel, which is stored
// row after row: the bias, the peepholes, then the matrix. Neighbouring threads read neighbouring groups.

const PANEL = 8u;
const BIAS_ROW = 0u;
const PEEPHOLE_ROW = 1u;
const MATRIX_ROW = 2u;

{% if half_weights %}
@group(0) @binding(1) var<storage, read> weights: array<vec2<u32>>;

fn weight(start: u32, row: u32) -> vec4<f32> {
    let bits = weights[start + row * PANEL];
    return vec4(unpack2x16float(bits.x), unpack2x16float(bits.y));
}
{% else %}
@group(0) @binding(1) var<storage, read> weights: array<vec4<f32>>;

fn weight(start: u32, row: u32) -> vec4<f32> {
    return weights[start + row * PANEL];
}
{% endif %}

// Where a group's rows start. Both numbers count from the first of this dispatch.
fn group_start(matrix: u32, group: u32) -> u32 {
    return p.weights + matrix * p.matrix_stride + group / PANEL * p.panel_stride + group % PANEL;
}

@group(0) @binding(2) var<storage, read> tables: array<u32>;
// Sums that a later dispatch finishes: [matrix, row, group].
@group(0) @binding(3) var<storage, read_write> sums: array<vec4<f32>>;

fn sum_position(matrix: u32, row: u32, group: u32) -> u32 {
    return (matrix * p.sums_rows + p.sums_first + row) * p.sums_groups + group;
}
