// Many steps of a small recurrent layer in one dispatch. A workgroup owns one sequence in one direction, so it
// waits for no other. `split` threads share each unit and keep their part of its weights in registers.
// A compiled recurrence of the same form runs here too, with its heads in place of the directions.

{% include "common.wgsl" %}
{# The weights are loaded only once, so wide loads would gain nothing. #}
{% set wide_loads = false %}
{% include "weights.wgsl" %}
{% from "scan/registers.wgsl" import print, load_registers, advance_registers, store_registers %}
{% set first_binding = 5 %}
{% set memory = "state" %}
{% include "cell.wgsl" if cell else "scan/operands.wgsl" %}
{% set own_hidden = "own.x" if cell else "r" ~ scan.multiplied %}
{% set share = (hidden + split - 1) // split %}
{% set padded = share * split %}
{% set swizzle = "." ~ components %}

@group(0) @binding(4) var<storage, read_write> state: array<f32>;

const HIDDEN = {{ hidden }}u;

// Two hidden states that take turns, so that one barrier a step separates writing from reading.
var<workgroup> h: array<f32, {{ 2 * padded }}>;
{% if split > 1 %}
var<workgroup> partial: array<vec4<f32>, {{ hidden * split }}>;
{% endif %}

@compute @workgroup_size({{ hidden * split }})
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
    let first = part * {{ share }}u;
{% for k in range(share) %}
{% if (split - 1) * share + k < hidden %}
    let w{{ k }} = weight(start, MATRIX_ROW + first + {{ k }}u){{ swizzle }};
{% else %}
    let w{{ k }} = select(vec4(0.0), weight(start, MATRIX_ROW + min(first + {{ k }}u, HIDDEN - 1u)), first + {{ k }}u < HIDDEN){{ swizzle }};
{% endif %}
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
        h[unit] = {{ own_hidden }};
    }
{% if padded > hidden %}
    if local < {{ padded - hidden }}u {
        h[HIDDEN + local] = 0.0;
        h[{{ padded }}u + HIDDEN + local] = 0.0;
    }
{% endif %}
    for (var step = p.first_step; step < min(p.end_step, length); step++) {
        workgroupBarrier();
        let at = turn + first;
        // Two chains of additions, so that neither waits for the adder.
{% for k in range(share) %}
        {{ "var sum" ~ k ~ " =" if k < 2 else "sum" ~ k % 2 ~ " +=" }} w{{ k }} * h[at + {{ k }}u];
{% endfor %}
        var past = vec4(sum0{{ " + sum1" if share > 1 }}{{ ", 0.0" * (4 - components | length) }});
{% if split > 1 %}
        partial[local] = past;
        workgroupBarrier();
{% endif %}
        turn = {{ padded }}u - turn;
        if part == 0u {
{% for other in range(1, split) %}
            past += partial[unit + {{ other * hidden }}u];
{% endfor %}
{% if cell %}
            let given = sums[sum_position(direction, tables[p.first_sums + step - p.first_step] + rank, unit)];
            own = advance(direction, given, past + bias, peepholes, own.x, own.y);
            write_output(direction, rank, step, length, unit, own.x);
{% else %}
            past += bias;
{{ advance_registers(scan) }}
{{ print(scan.stores) }}
{% endif %}
            h[turn + unit] = {{ own_hidden }};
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
