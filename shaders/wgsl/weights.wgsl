// Packed weights. Four columns, or the gates of one unit, make a group; eight groups make a panel, which is stored
// row after row: the bias, the peepholes, then the matrix. Neighbouring threads read neighbouring groups.

const PANEL = 8u;
const BIAS_ROW = 0u;
const PEEPHOLE_ROW = 1u;
const MATRIX_ROW = 2u;

{% if format == "Byte" %}
// A group of a matrix is one word of codes. Before the matrix come four words each of the bias, the peepholes and
// the scales, and one of zero points.
@group(0) @binding(1) var<storage, read> weights: array<u32>;

fn floats_of(start: u32, row: u32) -> vec4<f32> {
    let at = start + 4u * row * PANEL;
    return bitcast<vec4<f32>>(vec4(weights[at], weights[at + PANEL], weights[at + 2u * PANEL], weights[at + 3u * PANEL]));
}

fn bytes_of(start: u32, word: u32) -> vec4<f32> {
    return vec4<f32>((vec4(weights[start + word * PANEL]) >> vec4(0u, 8u, 16u, 24u)) & vec4(0xffu));
}

fn weight(start: u32, row: u32) -> vec4<f32> {
    if row < MATRIX_ROW {
        return floats_of(start, row);
    }
    return (bytes_of(start, 13u + p.skipped_rows + row - MATRIX_ROW) - bytes_of(start, 12u)) * floats_of(start, 2u);
}
{% else %}
// A software driver pays for each element that it loads, however wide that is.
{% set half_weights = format == "Half" %}
{% set words = 2 if half_weights else 4 %}
@group(0) @binding(1) var<storage, read> weights: array<{{ ["u64", "vec2<u64>"][words // 4] if wide_loads else "vec" ~ words ~ "<u32>" }}>;

fn weight(start: u32, row: u32) -> vec4<f32> {
    let loaded = weights[start + row * PANEL];
{% if wide_loads and half_weights %}
    return vec4(unpack2x16float(u32(loaded)), unpack2x16float(u32(loaded >> 32u)));
{% elif wide_loads %}
    return bitcast<vec4<f32>>(vec4(u32(loaded.x), u32(loaded.x >> 32u), u32(loaded.y), u32(loaded.y >> 32u)));
{% elif half_weights %}
    return vec4(unpack2x16float(loaded.x), unpack2x16float(loaded.y));
{% else %}
    return bitcast<vec4<f32>>(loaded);
{% endif %}
}
{% endif %}

// Where a group's rows start. Both numbers count from the first of this dispatch.
fn group_start(matrix: u32, group: u32) -> u32 {
    return p.weights + matrix * p.matrix_stride + group / PANEL * p.panel_stride + group % PANEL;
}

@group(0) @binding(2) var<storage, read> tables: array<u32>;
// Sums that a later dispatch finishes: [matrix, panel, row, group], so that a tile reads them in order.
@group(0) @binding(3) var<storage, read_write> sums: array<vec4<f32>>;

fn sum_position(matrix: u32, row: u32, group: u32) -> u32 {
    let panel = matrix * ((p.sums_groups + PANEL - 1u) / PANEL) + group / PANEL;
    return (panel * p.sums_rows + p.sums_first + row) * PANEL + group % PANEL;
}
