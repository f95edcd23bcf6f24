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

// What every kernel starts with: its parameters.
//
// Sizes and positions reach a kernel as data, so one kernel serves many shapes.

struct Params {
    weights: u32,
    matrix_stride: u32,
    panel_stride: u32,
    skipped_rows: u32,
    depth: u32,
    first_row: u32,
    first_matrix: u32,
    first_group: u32,
    groups: u32,
    rows: u32,
    left: u32,
    left_stride: u32,
    depth_stride: u32,
    row_table: u32,
    row_table_stride: u32,
    sums_first: u32,
    sums_rows: u32,
    sums_groups: u32,
    fault: u32,
    columns: u32,
    offsets: u32,
    continues: u32,
    finishes: u32,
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
}// Packed weights. Four columns, or the gates of one unit, make a group; eight groups make a panel, which is stored
// row after row: the bias, the peepholes, then the matrix. Neighbouring threads read neighbouring groups.

const PANEL = 8u;
const BIAS_ROW = 0u;
const PEEPHOLE_ROW = 1u;
const MATRIX_ROW = 2u;

// A software driver pays for each element that it loads, however wide that is.
@group(0) @binding(1) var<storage, read> weights: array<vec4<u32>>;

fn weight(start: u32, row: u32) -> vec4<f32> {
    let loaded = weights[start + row * PANEL];
    return bitcast<vec4<f32>>(loaded);
}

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
const ROWS = 2u;
const WIDTH = 16u;
const SPLIT = 1u;
const OWN_ROWS = 2u;
const BANDS = ROWS / OWN_ROWS;
// Threads side by side, each with other groups.
const ACROSS = WIDTH / 1u;
const THREADS = ACROSS * BANDS * SPLIT;

// The components of a group that are in use.
alias Sum = vec4<f32>;

@group(0) @binding(4) var<storage, read> left: array<f32>;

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
    return k * p.depth_stride;
}

fn rows_of(workgroup: vec3<u32>) -> u32 {
    return p.rows;
}

fn depth_of(workgroup: vec3<u32>) -> u32 {
    return p.depth;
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
    return weight(start, MATRIX_ROW + k).xyzw;
}

// A sum, with each component in its place in a group.
fn with_zeros(sum: Sum) -> vec4<f32> {
    var group = vec4(0.0);
    group.x = sum[0];
    group.y = sum[1];
    group.z = sum[2];
    group.w = sum[3];
    return group;
}

// Ends a product with an elementwise expression, or stores its sums for a later dispatch: a long
// inner dimension takes several, and so does a recurrent layer.

@group(0) @binding(5) var<storage, read_write> out0: array<Float>;


fn bias_of(start: u32) -> vec4<f32> {
    return select(weight(start, BIAS_ROW), vec4(0.0), p.continues == 1u);
}

fn finish(matrix: u32, row: u32, group: u32, start: u32, own: vec4<f32>) {
    var total = own;
    if p.continues == 1u {
        total += sums[sum_position(matrix, row, group)];
    }
    if p.finishes == 0u {
        sums[sum_position(matrix, row, group)] = total;
        return;
    }
    // The innermost axis of the views is the column.
    var at0 = p.words[0u + (0u) * 1u + 0u][1];
    var rest = row_number(matrix, row);
    let rank = p.words[0u + (0u) * 1u + 0u][0];
    for (var axis = 2u; axis < rank; axis++) {
        let size = p.words[0u + (axis) * 1u + 0u][0];
        let outer = rest / size;
        let own = rest - outer * size;
        rest = outer;
        at0 += own * p.words[0u + (axis) * 1u + 0u][1];
    }
    // The outermost axis needs no division, and is often the only one.
    at0 += rest * p.words[0u + (rank) * 1u + 0u][1];

    let column_stride0 = p.words[0u + (1u) * 1u + 0u][1];
    at0 += 4u * group * column_stride0;
    if 4u * group + 0u < p.columns {
        let product = total[0];
    let v1 = relu_float(product);
    out0[at0] = v1;

    }
    at0 += column_stride0;
    if 4u * group + 1u < p.columns {
        let product = total[1];
    let v1 = relu_float(product);
    out0[at0] = v1;

    }
    at0 += column_stride0;
    if 4u * group + 2u < p.columns {
        let product = total[2];
    let v1 = relu_float(product);
    out0[at0] = v1;

    }
    at0 += column_stride0;
    if 4u * group + 3u < p.columns {
        let product = total[3];
    let v1 = relu_float(product);
    out0[at0] = v1;

    }
    at0 += column_stride0;
}
// Each thread loads every row's elements itself.

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let thread = locate(workgroup, local);
    let depth = depth_of(workgroup);
    let own_weights0 = weights_of(workgroup, thread.group + 0u * ACROSS);
    var sum0_0 = Sum();
    var sum1_0 = Sum();
    let start0 = row_start(thread.matrix, thread.first_row + 0u);
    let start1 = row_start(thread.matrix, thread.first_row + 1u);

    // Four elements to a trip, because a software driver stores every sum at the end of each.
    let whole = depth & ~3u;
    for (var k = 4u * thread.part; k < whole; k += 4u * SPLIT) {
        let weights0 = matrix_weights(own_weights0, k + 0u);
        let offset0 = element_offset(k + 0u);
        let weights1 = matrix_weights(own_weights0, k + 1u);
        let offset1 = element_offset(k + 1u);
        let weights2 = matrix_weights(own_weights0, k + 2u);
        let offset2 = element_offset(k + 2u);
        let weights3 = matrix_weights(own_weights0, k + 3u);
        let offset3 = element_offset(k + 3u);
        {
            let elements = vec4(
                left[start0 + offset0],
                left[start0 + offset1],
                left[start0 + offset2],
                left[start0 + offset3],
            );
            sum0_0 += weights0 * elements.x;
            sum0_0 += weights1 * elements.y;
            sum0_0 += weights2 * elements.z;
            sum0_0 += weights3 * elements.w;
        }
        {
            let elements = vec4(
                left[start1 + offset0],
                left[start1 + offset1],
                left[start1 + offset2],
                left[start1 + offset3],
            );
            sum1_0 += weights0 * elements.x;
            sum1_0 += weights1 * elements.y;
            sum1_0 += weights2 * elements.z;
            sum1_0 += weights3 * elements.w;
        }
    }
    for (var k = whole + thread.part; k < depth; k += SPLIT) {
        let last_weights0 = matrix_weights(own_weights0, k);
        let offset = element_offset(k);
        let element0 = left[start0 + offset];
        sum0_0 += last_weights0 * element0;
        let element1 = left[start1 + offset];
        sum1_0 += last_weights0 * element1;
    }
    let rows = rows_of(workgroup);
    let bias0 = bias_of(own_weights0);
    // A few rows are finished in a trip, after which the other sums move up to take their names.
    for (var done = 0u; done < min(OWN_ROWS, rows - tile_start(workgroup)); done += 1u) {
        {
            let row = thread.first_row + done + 0u;
            let group = thread.group + 0u * ACROSS;
            if (group < p.groups) & (row < rows) {
                let total = with_zeros(sum0_0) + bias0;
                finish(thread.matrix, row, p.first_group + group, own_weights0, total);
            }
        }
        sum0_0 = sum1_0;
    }
}