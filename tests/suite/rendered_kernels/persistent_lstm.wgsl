// Many steps of a small recurrent layer in one dispatch. A workgroup owns one sequence in one direction, so it
// waits for no other. SPLIT threads share each unit. Each keeps what it can of its SHARE of the weights in
// registers, some more in workgroup memory, and loads the rest again in every step.
// A compiled recurrence of the same form runs here too, with its heads in place of the directions.

// What every kernel starts with: its parameters.
//
// Sizes and positions reach a kernel as data, so one kernel serves many shapes.

struct Params {
    weights: u32,
    matrix_stride: u32,
    panel_stride: u32,
    skipped_rows: u32,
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
    first_step: u32,
    end_step: u32,
    previous: u32,
    row_table: u32,
    first_sums: u32,
    reloaded: u32,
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
}// The equations of one unit of a recurrent layer. `given` is the input's product and `past` the hidden state's, each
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
@group(0) @binding(4) var<storage, read_write> state: array<f32>;

const HIDDEN = 24u;
const SPLIT = 2u;
const SHARE = 12u;

// Two hidden states that take turns, so that one barrier a step separates writing from reading. Each share
// has a line of its own, so that most indices are constants, which need no clamp and allow wide loads.
var<workgroup> h: array<array<array<f32, 4>, 3>, 2 * SPLIT>;
var<workgroup> partial: array<array<vec4<f32>, HIDDEN>, SPLIT - 1>;

fn set_hidden(turn: u32, unit: u32, value: f32) {
    h[turn + unit / SHARE][unit % SHARE / 4u][unit % SHARE % 4u] = value;
}

// The last share may reach past the matrix, and has zeros there.
fn matrix_weights(start: u32, k: u32) -> vec4<f32> {
    return weight(start, MATRIX_ROW + k);
}

@compute @workgroup_size(HIDDEN * SPLIT)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let unit = local % HIDDEN;
    let part = local / HIDDEN;
    let rank = id.x;
    let direction = id.z;
    let sequence = tables[p.row_table + 2u * rank + 1u];
    let length = tables[p.lengths + rank];
    let slot = (direction * p.batch + sequence) * HIDDEN + unit;

    let start = group_start(direction, unit);
    let first = part * SHARE;
    let w8 = matrix_weights(start, first + 8u).xyzw;
    let w9 = matrix_weights(start, first + 9u).xyzw;
    let w10 = matrix_weights(start, first + 10u).xyzw;
    let w11 = matrix_weights(start, first + 11u).xyzw;
    let bias = weight(start, BIAS_ROW);
    let peepholes = weight(start, PEEPHOLE_ROW);

    var own = vec2(state[p.previous + slot], state[p.cell_state + slot]);
    var turn = 0u;
    if part == 0u {
        set_hidden(turn, unit, own.x);
    }
    for (var step = p.first_step; step < min(p.end_step, length); step++) {
        // Asked for first, so that the product hides the wait.
        var given = vec4(0.0);
        if part == 0u {
            given = sums[sum_position(direction, tables[p.first_sums + step - p.first_step] + rank, unit)];
        }
        workgroupBarrier();
        let line = turn + part;
        // Two chains of additions, so that neither waits for the adder.
        var sum0 = w8 * h[line][2][0];
        var sum1 = w9 * h[line][2][1];
        sum0 += w10 * h[line][2][2];
        sum1 += w11 * h[line][2][3];
        // With a constant bound a compiler would unroll this, and load the weights before the first step.
        for (var quad = 0u; quad < p.reloaded / 4u; quad++) {
            sum0 += matrix_weights(start, first + 4u * quad + 0u).xyzw * h[line][quad][0];
            sum1 += matrix_weights(start, first + 4u * quad + 1u).xyzw * h[line][quad][1];
            sum0 += matrix_weights(start, first + 4u * quad + 2u).xyzw * h[line][quad][2];
            sum1 += matrix_weights(start, first + 4u * quad + 3u).xyzw * h[line][quad][3];
        }
        var past = vec4(sum0 + sum1);
        if part > 0u {
            partial[part - 1u][unit] = past;
        }
        workgroupBarrier();
        turn = SPLIT - turn;
        if part == 0u {
            past += partial[0][unit];
            own = advance(direction, given, past + bias, peepholes, own.x, own.y);
            write_output(direction, rank, step, length, unit, own.x);
            set_hidden(turn, unit, own.x);
        }
    }
    if part == 0u {
        state[p.last + slot] = own.x;
        state[p.cell_state + slot] = own.y;
    }
}