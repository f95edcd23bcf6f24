// The one tiled product behind MatMul, convolution and the recurrent layers.
//
// A thread multiplies one group of packed weights by ROWS rows, so each weight that it loads is used
// that often. The rows are read where they lie: `tables` gives each one's position and number and,
// for a convolution, the offset of each of its elements. SPLIT threads share the inner dimension,
// which keeps a large GPU busy at a small batch. The third dimension of the dispatch is the matrix:
// a direction, a group, or one of a stack.
//
// One file says what becomes of the sums, in `finish`, and one how the rows are staged, in `main`.
// The template unrolls every loop over rows: indexed sums would not stay in registers.

{% include "common.wgsl" %}
{% include "weights.wgsl" %}

const ROWS = {{ tile.rows }}u;
const WIDTH = {{ tile.width }}u;
const SPLIT = {{ tile.split }}u;
const THREADS = WIDTH * SPLIT;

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

// What one thread works on.
struct Thread {
    // Which of the SPLIT threads of its group it is.
    part: u32,
    group: u32,
    matrix: u32,
    first_row: u32,
    // Where its group's weights start.
    weights: u32,
}

// Spare threads repeat the last group and row, because they must still take part in the staging.
fn locate(workgroup: vec3<u32>, local: u32) -> Thread {
    let group = workgroup.x * WIDTH + local % WIDTH;
    return Thread(
        select(0u, local / WIDTH, SPLIT > 1u),
        group,
        p.first_matrix + workgroup.z,
        tile_start(workgroup),
        group_start(workgroup.z, min(group, p.groups - 1u)),
    );
}

// The first row of a workgroup.
fn tile_start(workgroup: vec3<u32>) -> u32 {
    return p.first_row + workgroup.y * ROWS;
}

fn matrix_weights(thread: Thread, k: u32) -> Sum {
    return weight(thread.weights, MATRIX_ROW + k).{{ components }};
}

fn with_bias(sum: Sum, bias: vec4<f32>) -> vec4<f32> {
    var total = bias;
{% for component in components %}
    total.{{ component }} += sum{{ "[" ~ loop.index0 ~ "]" if components | length > 1 else "" }};
{% endfor %}
    return total;
}

{% if tile.split > 1 %}
var<workgroup> partial: array<Sum, THREADS>;

// Adds up what the threads of one group have left in `partial`.
fn joined(local: u32) -> Sum {
    var sum = partial[local % WIDTH];
{% for part in range(1, tile.split) %}
    sum += partial[local % WIDTH + {{ part }}u * WIDTH];
{% endfor %}
    return sum;
}

{% endif %}
{% include "product/step.wgsl" if cell else "product/scan.wgsl" if scan else "product/expression.wgsl" %}

{% include "product/" ~ tile.staging | lower ~ ".wgsl" %}
