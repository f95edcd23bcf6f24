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
    batch: u32,
    width: u32,
    first_reversed: u32,
    lengths: u32,
    output_starts: u32,
    time_stride: u32,
    last: u32,
    cell_state: u32,
    step: u32,
    previous: u32,
    next: u32,
    handed_on: u32,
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
const SPLIT = 4u;
const THREADS = WIDTH * SPLIT;

// The components of a group that are in use.
alias Sum = vec4<f32>;

@group(0) @binding(4) var<storage, read_write> left: array<f32>;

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
    return weight(thread.weights, MATRIX_ROW + k).xyzw;
}

fn with_bias(sum: Sum, bias: vec4<f32>) -> vec4<f32> {
    var total = bias;
    total.x += sum[0];
    total.y += sum[1];
    total.z += sum[2];
    total.w += sum[3];
    return total;
}

var<workgroup> partial: array<Sum, THREADS>;

// Adds up what the threads of one group have left in `partial`.
fn joined(local: u32) -> Sum {
    var sum = partial[local % WIDTH];
    sum += partial[local % WIDTH + 1u * WIDTH];
    sum += partial[local % WIDTH + 2u * WIDTH];
    sum += partial[local % WIDTH + 3u * WIDTH];
    return sum;
}

// Ends the product of one recurrent step. `left` holds all the state, by sequence: two hidden
// states that take turns, the final one, the cell state, and what one stage hands to the next.

// The equations of one unit of a recurrent layer. `given` is the input's product and `past` the hidden state's, each
// with its bias, in ONNX's order of gates.

@group(0) @binding(5) var<storage, read_write> y: array<f32>;

fn activate0(direction: u32, x: f32) -> f32 {
    return sigmoid_float(x);
}
fn activate1(direction: u32, x: f32) -> f32 {
    return tanh_float(x);
}
fn activate2(direction: u32, x: f32) -> f32 {
    return tanh_float(x);
}

fn bounded(x: f32) -> f32 {
    return x;
}

fn gate(direction: u32, sum: f32) -> f32 {
    return activate0(direction, bounded(sum));
}


// The new hidden and cell states.
fn advance(direction: u32, given: vec4<f32>, past: vec4<f32>, peepholes: vec4<f32>, h: f32, c: f32) -> vec2<f32> {
    let both = given + past;
    let input = gate(direction, both.x);
    let forget = gate(direction, both.z);
    let next = forget * c + input * activate1(direction, bounded(both.w));
    return vec2(gate(direction, both.y) * activate2(direction, next), next);
}

fn write_output(direction: u32, rank: u32, step: u32, length: u32, unit: u32, h: f32) {
    let time = select(step, length - 1u - step, direction >= p.first_reversed);
    y[tables[p.output_starts + rank] + time * p.time_stride + direction * p.width + unit] = h;
}
fn bias_of(thread: Thread) -> vec4<f32> {
    return weight(thread.weights, BIAS_ROW);
}

fn finish(direction: u32, rank: u32, unit: u32, start: u32, past: vec4<f32>) {
    let sequence = row_number(direction, rank);
    let slot = direction * p.batch + sequence;
    let of_width = slot * p.width + unit;
    let of_units = slot * p.sums_groups + unit;
    let given = sums[sum_position(direction, rank, unit)];
    let next = advance(direction, given, past, weight(start, PEEPHOLE_ROW), 0.0, left[p.cell_state + of_units]);
    left[p.cell_state + of_units] = next.y;
    let h = next.x;
    let length = tables[p.lengths + rank];
    write_output(direction, rank, p.step, length, unit, h);
    left[select(p.next, p.last, p.step + 1u == length) + of_width] = h;
}
// The threads together copy a slab of the rows into workgroup memory, and then each multiplies its
// TURNS elements of every row.

const TURNS = 8u;
// Elements of each row in a slab.
const SLAB = TURNS * SPLIT;

var<workgroup> staged: array<f32, ROWS * SLAB>;

// Fills one place of the slab at `base` from the row at `start`, with zero past the row's end.
fn stage(place: u32, start: u32, base: u32) {
    if place < ROWS * SLAB {
        let k = base + place % SLAB;
        staged[place] = select(0.0, left[start + element_offset(min(k, p.depth - 1u))], k < p.depth);
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let thread = locate(workgroup, local);
    var sum0 = Sum();
    var sum1 = Sum();
    let start0 = row_start(thread.matrix, thread.first_row + (local + 0u * THREADS) / SLAB);

    for (var base = 0u; base < p.depth; base += SLAB) {
        workgroupBarrier();
        stage(local + 0u * THREADS, start0, base);
        workgroupBarrier();
        {
            let own = thread.part * TURNS + 0u;
            let loaded = matrix_weights(thread, min(base + own, p.depth - 1u));
            let own_weights = select(Sum(), loaded, base + own < p.depth);
            sum0 += own_weights * staged[0u * SLAB + own];
            sum1 += own_weights * staged[1u * SLAB + own];
        }
        {
            let own = thread.part * TURNS + 1u;
            let loaded = matrix_weights(thread, min(base + own, p.depth - 1u));
            let own_weights = select(Sum(), loaded, base + own < p.depth);
            sum0 += own_weights * staged[0u * SLAB + own];
            sum1 += own_weights * staged[1u * SLAB + own];
        }
        {
            let own = thread.part * TURNS + 2u;
            let loaded = matrix_weights(thread, min(base + own, p.depth - 1u));
            let own_weights = select(Sum(), loaded, base + own < p.depth);
            sum0 += own_weights * staged[0u * SLAB + own];
            sum1 += own_weights * staged[1u * SLAB + own];
        }
        {
            let own = thread.part * TURNS + 3u;
            let loaded = matrix_weights(thread, min(base + own, p.depth - 1u));
            let own_weights = select(Sum(), loaded, base + own < p.depth);
            sum0 += own_weights * staged[0u * SLAB + own];
            sum1 += own_weights * staged[1u * SLAB + own];
        }
        {
            let own = thread.part * TURNS + 4u;
            let loaded = matrix_weights(thread, min(base + own, p.depth - 1u));
            let own_weights = select(Sum(), loaded, base + own < p.depth);
            sum0 += own_weights * staged[0u * SLAB + own];
            sum1 += own_weights * staged[1u * SLAB + own];
        }
        {
            let own = thread.part * TURNS + 5u;
            let loaded = matrix_weights(thread, min(base + own, p.depth - 1u));
            let own_weights = select(Sum(), loaded, base + own < p.depth);
            sum0 += own_weights * staged[0u * SLAB + own];
            sum1 += own_weights * staged[1u * SLAB + own];
        }
        {
            let own = thread.part * TURNS + 6u;
            let loaded = matrix_weights(thread, min(base + own, p.depth - 1u));
            let own_weights = select(Sum(), loaded, base + own < p.depth);
            sum0 += own_weights * staged[0u * SLAB + own];
            sum1 += own_weights * staged[1u * SLAB + own];
        }
        {
            let own = thread.part * TURNS + 7u;
            let loaded = matrix_weights(thread, min(base + own, p.depth - 1u));
            let own_weights = select(Sum(), loaded, base + own < p.depth);
            sum0 += own_weights * staged[0u * SLAB + own];
            sum1 += own_weights * staged[1u * SLAB + own];
        }
    }

    // A few rows are finished in a trip, after which the other sums move up to take their names.
    let bias = bias_of(thread);
    for (var done = 0u; done < min(ROWS, p.rows - tile_start(workgroup)); done += 1u) {
        {
            let own = done + 0u;
            let row = thread.first_row + own;
            workgroupBarrier();
            partial[local] = sum0;
            workgroupBarrier();
            if (thread.group < p.groups) & (row < p.rows) & (thread.part == own % SPLIT) {
                let total = with_bias(joined(local), bias);
                finish(thread.matrix, row, p.first_group + thread.group, thread.weights, total);
            }
        }
        sum0 = sum1;
    }}