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
const ROWS = 32u;
const WIDTH = 16u;
const SPLIT = 4u;
const OWN_ROWS = 8u;
const BANDS = ROWS / OWN_ROWS;
// Threads side by side, each with other groups.
const ACROSS = WIDTH / 1u;
const THREADS = ACROSS * BANDS * SPLIT;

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

var<workgroup> nearby: array<array<vec4<f32>, 128>, OWN_ROWS>;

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
fn bias_of(start: u32) -> vec4<f32> {
    return weight(start, BIAS_ROW);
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
// The threads together copy a slab of the operands into `nearby`, and each multiplies 8 rows by its groups over
// 8 elements of that slab. The next slab is loaded meanwhile.
//
// `nearby` has 8 lines. A place in one holds four floats: a quad of a row's elements, or a group of weights. With
// two bands and a SPLIT of 2, a slab has 16 elements of each of 16 rows, and lies like this:
//
//            |<---------------------- ROW_PLACES ----------------------->|<----- WEIGHT_PLACES ----->|
//            |    band 0: QUADS places    |            band 1            | WIDTH groups for each part|
//            |   part 0    |    part 1    |    part 0    |    part 1     |   part 0    |   part 1    |
//     line 0 | row 0, 0..8 | row 0, 8..16 | row  8, 0..8 | row  8, 8..16 |  element 0  | element  8  |
//     line 1 | row 1, 0..8 | row 1, 8..16 | row  9, 0..8 | row  9, 8..16 |  element 1  | element  9  |
//      ...
//     line 7 | row 7, 0..8 | row 7, 8..16 | row 15, 0..8 | row 15, 8..16 |  element 7  | element 15  |
//
// To copy, the threads take the places of each side in reading order, and start again below until all 8 lines are
// full. To multiply, a thread reads down two columns: that of its band and part, which starts at `row_place`, and
// that of its part and group, at `weight_place`. With one band no weight is shared, and none is staged.
//
// The line that is read is always a constant, and the place is the same in every trip: an index that changed would
// be clamped at each load.

// Elements of each row in a slab.
const SLAB = 8u * SPLIT;
const QUADS = SLAB / 4u;
const ROW_PLACES = BANDS * QUADS;
const WEIGHT_PLACES = SPLIT * WIDTH;
// The lines that the threads fill with one load each.
const ROW_LINES = THREADS / ROW_PLACES;
const WEIGHT_LINES = THREADS / WEIGHT_PLACES;

// Four elements of a row, from `first` in the slab at `base` on.
fn load_elements(start: u32, first: u32, base: u32) -> vec4<f32> {
    return vec4(
        left[start + element_offset(base + 0u)],
        left[start + element_offset(base + 1u)],
        left[start + element_offset(base + 2u)],
        left[start + element_offset(base + 3u)],
    );
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let thread = locate(workgroup, local);
    let depth = depth_of(workgroup);
    let own_weights0 = weights_of(workgroup, thread.group + 0u * ACROSS);
    var sum0_0 = Sum();
    var sum1_0 = Sum();
    var sum2_0 = Sum();
    var sum3_0 = Sum();
    var sum4_0 = Sum();
    var sum5_0 = Sum();
    var sum6_0 = Sum();
    var sum7_0 = Sum();

    // What this thread copies. Not every compiler would move this out of the loop.
    let row_line = local / ROW_PLACES;
    let filled_row_place = local % ROW_PLACES;
    let first_element = 4u * (local % QUADS);
    let staged_row = tile_start(workgroup) + filled_row_place / QUADS * 8u + row_line;
    let staged_start0 = row_start(thread.matrix, staged_row + 0u * ROW_LINES) + element_offset(first_element);
    var next_elements0 = vec4(0.0);
    let weight_line = local / WEIGHT_PLACES;
    let filled_weight_place = ROW_PLACES + local % WEIGHT_PLACES;
    let weight_row = MATRIX_ROW + local % WEIGHT_PLACES / WIDTH * 8u + weight_line;
    let staged_weights = weights_of(workgroup, workgroup.x * WIDTH + local % WIDTH);
    var next_weights0 = vec4(0.0);
    var next_weights1 = vec4(0.0);
    let weight_place = ROW_PLACES + thread.part * WIDTH + local % ACROSS;
    let row_place = local / ACROSS % BANDS * QUADS + 2u * thread.part;

    let whole = depth / SLAB * SLAB;
    if whole > 0u {
        next_elements0 = load_elements(staged_start0, first_element, 0u);
        next_weights0 = weight(staged_weights, weight_row + 0u + 0u * WEIGHT_LINES);
        next_weights1 = weight(staged_weights, weight_row + 0u + 1u * WEIGHT_LINES);

    }
    for (var base = 0u; base < whole; base += SLAB) {
        workgroupBarrier();
        nearby[row_line + 0u * ROW_LINES][filled_row_place] = next_elements0;
        nearby[weight_line + 0u * WEIGHT_LINES][filled_weight_place] = next_weights0;
        nearby[weight_line + 1u * WEIGHT_LINES][filled_weight_place] = next_weights1;
        workgroupBarrier();
        let next = min(base + SLAB, whole - SLAB);
        next_elements0 = load_elements(staged_start0, first_element, next);
        next_weights0 = weight(staged_weights, weight_row + next + 0u * WEIGHT_LINES);
        next_weights1 = weight(staged_weights, weight_row + next + 1u * WEIGHT_LINES);

        let weights0_0 = nearby[0][weight_place + 0u * ACROSS].xyzw;
        let weights1_0 = nearby[1][weight_place + 0u * ACROSS].xyzw;
        let weights2_0 = nearby[2][weight_place + 0u * ACROSS].xyzw;
        let weights3_0 = nearby[3][weight_place + 0u * ACROSS].xyzw;
        let elements0_0 = nearby[0][row_place + 0u];
        let elements1_0 = nearby[1][row_place + 0u];
        sum0_0 += weights0_0 * elements0_0[0];
        sum0_0 += weights1_0 * elements0_0[1];
        sum0_0 += weights2_0 * elements0_0[2];
        sum0_0 += weights3_0 * elements0_0[3];
        sum1_0 += weights0_0 * elements1_0[0];
        sum1_0 += weights1_0 * elements1_0[1];
        sum1_0 += weights2_0 * elements1_0[2];
        sum1_0 += weights3_0 * elements1_0[3];
        let elements2_0 = nearby[2][row_place + 0u];
        let elements3_0 = nearby[3][row_place + 0u];
        sum2_0 += weights0_0 * elements2_0[0];
        sum2_0 += weights1_0 * elements2_0[1];
        sum2_0 += weights2_0 * elements2_0[2];
        sum2_0 += weights3_0 * elements2_0[3];
        sum3_0 += weights0_0 * elements3_0[0];
        sum3_0 += weights1_0 * elements3_0[1];
        sum3_0 += weights2_0 * elements3_0[2];
        sum3_0 += weights3_0 * elements3_0[3];
        let elements4_0 = nearby[4][row_place + 0u];
        let elements5_0 = nearby[5][row_place + 0u];
        sum4_0 += weights0_0 * elements4_0[0];
        sum4_0 += weights1_0 * elements4_0[1];
        sum4_0 += weights2_0 * elements4_0[2];
        sum4_0 += weights3_0 * elements4_0[3];
        sum5_0 += weights0_0 * elements5_0[0];
        sum5_0 += weights1_0 * elements5_0[1];
        sum5_0 += weights2_0 * elements5_0[2];
        sum5_0 += weights3_0 * elements5_0[3];
        let elements6_0 = nearby[6][row_place + 0u];
        let elements7_0 = nearby[7][row_place + 0u];
        sum6_0 += weights0_0 * elements6_0[0];
        sum6_0 += weights1_0 * elements6_0[1];
        sum6_0 += weights2_0 * elements6_0[2];
        sum6_0 += weights3_0 * elements6_0[3];
        sum7_0 += weights0_0 * elements7_0[0];
        sum7_0 += weights1_0 * elements7_0[1];
        sum7_0 += weights2_0 * elements7_0[2];
        sum7_0 += weights3_0 * elements7_0[3];
        let weights4_0 = nearby[4][weight_place + 0u * ACROSS].xyzw;
        let weights5_0 = nearby[5][weight_place + 0u * ACROSS].xyzw;
        let weights6_0 = nearby[6][weight_place + 0u * ACROSS].xyzw;
        let weights7_0 = nearby[7][weight_place + 0u * ACROSS].xyzw;
        let elements0_1 = nearby[0][row_place + 1u];
        let elements1_1 = nearby[1][row_place + 1u];
        sum0_0 += weights4_0 * elements0_1[0];
        sum0_0 += weights5_0 * elements0_1[1];
        sum0_0 += weights6_0 * elements0_1[2];
        sum0_0 += weights7_0 * elements0_1[3];
        sum1_0 += weights4_0 * elements1_1[0];
        sum1_0 += weights5_0 * elements1_1[1];
        sum1_0 += weights6_0 * elements1_1[2];
        sum1_0 += weights7_0 * elements1_1[3];
        let elements2_1 = nearby[2][row_place + 1u];
        let elements3_1 = nearby[3][row_place + 1u];
        sum2_0 += weights4_0 * elements2_1[0];
        sum2_0 += weights5_0 * elements2_1[1];
        sum2_0 += weights6_0 * elements2_1[2];
        sum2_0 += weights7_0 * elements2_1[3];
        sum3_0 += weights4_0 * elements3_1[0];
        sum3_0 += weights5_0 * elements3_1[1];
        sum3_0 += weights6_0 * elements3_1[2];
        sum3_0 += weights7_0 * elements3_1[3];
        let elements4_1 = nearby[4][row_place + 1u];
        let elements5_1 = nearby[5][row_place + 1u];
        sum4_0 += weights4_0 * elements4_1[0];
        sum4_0 += weights5_0 * elements4_1[1];
        sum4_0 += weights6_0 * elements4_1[2];
        sum4_0 += weights7_0 * elements4_1[3];
        sum5_0 += weights4_0 * elements5_1[0];
        sum5_0 += weights5_0 * elements5_1[1];
        sum5_0 += weights6_0 * elements5_1[2];
        sum5_0 += weights7_0 * elements5_1[3];
        let elements6_1 = nearby[6][row_place + 1u];
        let elements7_1 = nearby[7][row_place + 1u];
        sum6_0 += weights4_0 * elements6_1[0];
        sum6_0 += weights5_0 * elements6_1[1];
        sum6_0 += weights6_0 * elements6_1[2];
        sum6_0 += weights7_0 * elements6_1[3];
        sum7_0 += weights4_0 * elements7_1[0];
        sum7_0 += weights5_0 * elements7_1[1];
        sum7_0 += weights6_0 * elements7_1[2];
        sum7_0 += weights7_0 * elements7_1[3];
    }

    // What fills no slab is read where it lies, so that the loop above needs no test.
    if whole < depth {
        let start0 = row_start(thread.matrix, thread.first_row + 0u);
        let start1 = row_start(thread.matrix, thread.first_row + 1u);
        let start2 = row_start(thread.matrix, thread.first_row + 2u);
        let start3 = row_start(thread.matrix, thread.first_row + 3u);
        let start4 = row_start(thread.matrix, thread.first_row + 4u);
        let start5 = row_start(thread.matrix, thread.first_row + 5u);
        let start6 = row_start(thread.matrix, thread.first_row + 6u);
        let start7 = row_start(thread.matrix, thread.first_row + 7u);
    for (var k = whole + thread.part; k < depth; k += SPLIT) {
        let last_weights0 = matrix_weights(own_weights0, k);
        let offset = element_offset(k);
        let element0 = left[start0 + offset];
        sum0_0 += last_weights0 * element0;
        let element1 = left[start1 + offset];
        sum1_0 += last_weights0 * element1;
        let element2 = left[start2 + offset];
        sum2_0 += last_weights0 * element2;
        let element3 = left[start3 + offset];
        sum3_0 += last_weights0 * element3;
        let element4 = left[start4 + offset];
        sum4_0 += last_weights0 * element4;
        let element5 = left[start5 + offset];
        sum5_0 += last_weights0 * element5;
        let element6 = left[start6 + offset];
        sum6_0 += last_weights0 * element6;
        let element7 = left[start7 + offset];
        sum7_0 += last_weights0 * element7;
    }    }

    let rows = rows_of(workgroup);
    let bias0 = bias_of(own_weights0);
    // The parts leave their sums in `nearby`, a line for each row. Then each row has a part that finishes it.
    let place = local % 128u;
    workgroupBarrier();
    if local / 128u == 0u {
        nearby[0][place] = with_zeros(sum0_0);
        nearby[1][place] = with_zeros(sum1_0);
        nearby[2][place] = with_zeros(sum2_0);
        nearby[3][place] = with_zeros(sum3_0);
        nearby[4][place] = with_zeros(sum4_0);
        nearby[5][place] = with_zeros(sum5_0);
        nearby[6][place] = with_zeros(sum6_0);
        nearby[7][place] = with_zeros(sum7_0);
    }
    workgroupBarrier();
    if local / 128u == 1u {
        nearby[0][place] += with_zeros(sum0_0);
        nearby[1][place] += with_zeros(sum1_0);
        nearby[2][place] += with_zeros(sum2_0);
        nearby[3][place] += with_zeros(sum3_0);
        nearby[4][place] += with_zeros(sum4_0);
        nearby[5][place] += with_zeros(sum5_0);
        nearby[6][place] += with_zeros(sum6_0);
        nearby[7][place] += with_zeros(sum7_0);
    }
    workgroupBarrier();
    let first_place = local % 64u;
    for (var own = thread.part; own < OWN_ROWS; own += SPLIT) {
        var total = nearby[own][first_place];
        total += nearby[own][first_place + 64u];

        let row = thread.first_row + own;
        if (thread.group < p.groups) & (row < rows) {
            finish(thread.matrix, row, p.first_group + thread.group, own_weights0, total + bias0);
        }
    }}