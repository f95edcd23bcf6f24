// Many steps of a small recurrent layer in one dispatch. A workgroup owns one sequence in one direction, so it
// waits for no other. SPLIT threads share each unit. Each keeps what it can of its SHARE of the weights in
// registers, some more in workgroup memory, and loads the rest again in every step.
// A compiled recurrence of the same form runs here too, with its heads in place of the directions.

{% include "common.wgsl" %}
{# Wide loads are for software drivers, which load the weights only once. #}
{% set wide_loads = false %}
{% include "weights.wgsl" %}
{% from "scan/registers.wgsl" import print, load_registers, advance_registers, store_registers %}
{% set first_binding = 5 %}
{% set memory = "state" %}
{% include "cell.wgsl" if cell else "scan/operands.wgsl" %}
{% set own_hidden = "own.x" if cell else "r" ~ scan.multiplied %}
{% set split = residence.split %}
{% set share = residence.reloaded + residence.nearby + residence.in_registers %}
{% set first_in_registers = residence.reloaded + residence.nearby %}
{% set swizzle = "." ~ components %}

@group(0) @binding(4) var<storage, read_write> state: array<f32>;

const HIDDEN = {{ hidden }}u;
const SPLIT = {{ split }}u;
const SHARE = {{ share }}u;

// Two hidden states that take turns, so that one barrier a step separates writing from reading. Each share
// has a line of its own, so that most indices are constants, which need no clamp and allow wide loads.
var<workgroup> h: array<array<array<f32, 4>, {{ (share + 3) // 4 }}>, 2 * SPLIT>;
{% if split > 1 %}
var<workgroup> partial: array<array<vec4<f32>, HIDDEN>, SPLIT - 1>;
{% endif %}
{% if residence.nearby > 0 %}
var<workgroup> nearby: array<array<vec4<f32>, HIDDEN * SPLIT>, {{ residence.nearby }}>;
{% endif %}

fn set_hidden(turn: u32, unit: u32, value: f32) {
    h[turn + unit / SHARE][unit % SHARE / 4u][unit % SHARE % 4u] = value;
}

// The last share may reach past the matrix, and has zeros there.
fn matrix_weights(start: u32, k: u32) -> vec4<f32> {
{% if share * split > hidden %}
    return select(vec4(0.0), weight(start, MATRIX_ROW + min(k, HIDDEN - 1u)), k < HIDDEN);
{% else %}
    return weight(start, MATRIX_ROW + k);
{% endif %}
}

@compute @workgroup_size(HIDDEN * SPLIT)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let unit = local % HIDDEN;
    let part = {{ "local / HIDDEN" if split > 1 else "0u" }};
    let rank = id.x;
    let direction = id.z;
{% if cell %}
    let sequence = tables[p.row_table + 2u * rank + 1u];
    let length = tables[p.lengths + rank];
    let slot = (direction * p.batch + sequence) * HIDDEN + unit;
{% else %}
    let sequence = sequence_at(rank);
    let length = sequence.length;
    let channel = direction * HIDDEN + unit;
{% endif %}

    let start = group_start(direction, unit);
    let first = part * SHARE;
{% for line in range(residence.nearby) %}
    nearby[{{ line }}][local] = matrix_weights(start, first + {{ residence.reloaded + line }}u);
{% endfor %}
{% for k in range(first_in_registers, share) %}
    let w{{ k }} = matrix_weights(start, first + {{ k }}u){{ swizzle }};
{% endfor %}
    let bias = weight(start, BIAS_ROW);
{% if cell %}
    let peepholes = weight(start, PEEPHOLE_ROW);

    var own = vec2(state[p.previous + slot], state[p.cell_state + slot]);
{% else %}
{{ load_registers(scan, "state") }}
{% endif %}
    var turn = 0u;
    if part == 0u {
        set_hidden(turn, unit, {{ own_hidden }});
    }
{% if share * split > hidden %}
    if local < SHARE * SPLIT - HIDDEN {
        set_hidden(0u, HIDDEN + local, 0.0);
        set_hidden(SPLIT, HIDDEN + local, 0.0);
    }
{% endif %}
    for (var step = p.first_step; step < min(p.end_step, length); step++) {
{% if cell %}
        // Asked for first, so that the product hides the wait.
        var given = vec4(0.0);
        if part == 0u {
            given = sums[sum_position(direction, tables[p.first_sums + step - p.first_step] + rank, unit)];
        }
{% endif %}
        workgroupBarrier();
        let line = turn + part;
        // Two chains of additions, so that neither waits for the adder.
{% for k in range(first_in_registers, share) %}
        {{ "var sum" ~ loop.index0 ~ " =" if loop.index0 < 2 else "sum" ~ k % 2 ~ " +=" }} w{{ k }} * h[line][{{ k // 4 }}][{{ k % 4 }}];
{% endfor %}
{% for k in range(residence.reloaded, first_in_registers) %}
        sum{{ k % 2 }} += nearby[{{ loop.index0 }}][local]{{ swizzle }} * h[line][{{ k // 4 }}][{{ k % 4 }}];
{% endfor %}
{% if residence.reloaded > 0 %}
        // With a constant bound a compiler would unroll this, and load the weights before the first step.
        for (var quad = 0u; quad < p.reloaded / 4u; quad++) {
{% for k in range(4) %}
            sum{{ k % 2 }} += matrix_weights(start, first + 4u * quad + {{ k }}u){{ swizzle }} * h[line][quad][{{ k }}];
{% endfor %}
        }
{% endif %}
        var past = vec4(sum0{{ " + sum1" if share > 1 }}{{ ", 0.0" * (4 - components | length) }});
{% if split > 1 %}
        if part > 0u {
            partial[part - 1u][unit] = past;
        }
        workgroupBarrier();
{% endif %}
        turn = SPLIT - turn;
        if part == 0u {
{% for other in range(split - 1) %}
            past += partial[{{ other }}][unit];
{% endfor %}
{% if cell %}
            own = advance(direction, given, past + bias, peepholes, own.x, own.y);
            write_output(direction, rank, step, length, unit, own.x);
{% else %}
            past += bias;
{{ advance_registers(scan) }}
{{ print(scan.stores) }}
{% endif %}
            set_hidden(turn, unit, {{ own_hidden }});
        }
    }
    if part == 0u {
{% if cell %}
        state[p.last + slot] = own.x;
        state[p.cell_state + slot] = own.y;
{% else %}
{{ store_registers(scan, "state") }}
{% endif %}
    }
}
