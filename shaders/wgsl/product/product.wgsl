// The one tiled product behind MatMul, convolution and the recurrent layers.
//
// A workgroup multiplies ROWS rows by WIDTH groups of packed weights, and loads each of those once. A
// thread keeps the sums of OWN_ROWS rows and one or two groups. The rows are read where they lie: `tables`
// gives each one's position and number and, for a convolution, the offset of each of its elements. SPLIT
// threads share the inner dimension, which keeps a large GPU busy at a small batch. The third dimension
// of the dispatch is the matrix: a direction, a layer, a group, or one of a stack.
//
// One file says what becomes of the sums, in `finish`, and one how the rows are staged, in `main`.
// The template unrolls every loop over rows: indexed sums would not stay in registers.

{# Bindings: 0 is `p`, from `params.rs`; 1 to 3 are the weights, tables and sums of `weights.wgsl`; 4 is `left`; the
   ending's follow. `own_rows`, `bands` and `places` come from `Tile::variables`. A band is one thread's rows. #}
{% include "common.wgsl" %}
{% include "weights.wgsl" %}

const ROWS = {{ tile.rows }}u;
const WIDTH = {{ tile.width }}u;
const SPLIT = {{ tile.split }}u;
const OWN_ROWS = {{ own_rows }}u;
const BANDS = ROWS / OWN_ROWS;
// Threads side by side, each with other groups.
const ACROSS = WIDTH / {{ own_groups }}u;
const THREADS = ACROSS * BANDS * SPLIT;

// The components of a group that are in use.
alias Sum = {{ ["f32", "vec2<f32>", "vec3<f32>", "vec4<f32>"][components | length - 1] }};

@group(0) @binding(4) var<storage, {{ "read_write" if cell or scan else "read" }}> left: array<f32>;

fn row_entry(matrix: u32, row: u32, word: u32) -> u32 {
    return tables[p.row_table + matrix * p.row_table_stride + 2u * min(row, p.rows - 1u) + word];
}

fn row_start(matrix: u32, row: u32) -> u32 {
    return p.left + matrix * p.left_stride + row_entry(matrix, row, 0u);
}

fn row_number(matrix: u32, row: u32) -> u32 {
    return row_entry(matrix, row, 1u);
}

// Where element `k` of a row is, from the row's start.
fn element_offset(k: u32) -> u32 {
    return {{ "tables[p.offsets + k]" if tabled else "k * p.depth_stride" }};
}

{% if stacked %}
// The layers of a stack are at different steps, and the lowest multiplies no input.
{% endif %}
fn rows_of(workgroup: vec3<u32>) -> u32 {
    return {{ "p.words[p.first_matrix + workgroup.z].x" if stacked else "p.rows" }};
}

fn depth_of(workgroup: vec3<u32>) -> u32 {
    return {{ "select(p.depth, p.width, p.first_matrix + workgroup.z == 0u)" if stacked else "p.depth" }};
}

// What one thread works on.
struct Thread {
    // Which of the SPLIT threads of its sums it is.
    part: u32,
    group: u32,
    matrix: u32,
    first_row: u32,
}

fn locate(workgroup: vec3<u32>, local: u32) -> Thread {
    return Thread(
        select(0u, local / (ACROSS * BANDS), SPLIT > 1u),
        workgroup.x * WIDTH + local % ACROSS,
        p.first_matrix + workgroup.z,
        tile_start(workgroup) + local / ACROSS % BANDS * OWN_ROWS,
    );
}

// Where a group's weights start. Spare threads repeat the last group and row, because they must still
// take part in the staging.
fn weights_of(workgroup: vec3<u32>, group: u32) -> u32 {
    return group_start(workgroup.z, min(group, p.groups - 1u));
}

// The first row of a workgroup.
fn tile_start(workgroup: vec3<u32>) -> u32 {
    return p.first_row + workgroup.y * ROWS;
}

fn matrix_weights(start: u32, k: u32) -> Sum {
    return weight(start, MATRIX_ROW + k).{{ components }};
}

// A sum, with each component in its place in a group.
fn with_zeros(sum: Sum) -> vec4<f32> {
    var group = vec4(0.0);
{% for component in components %}
    group.{{ component }} = sum{{ "[" ~ loop.index0 ~ "]" if components | length > 1 else "" }};
{% endfor %}
    return group;
}

{% if places > 0 %}
var<workgroup> nearby: array<array<vec4<f32>, {{ places }}>, OWN_ROWS>;

{% endif %}
{% set ending = "stack" if stacked else "step" if cell else "scan" if scan else "expression" %}
{% include "product/" ~ ending ~ ".wgsl" %}

{% include "product/" ~ tile.staging | lower ~ ".wgsl" %}
