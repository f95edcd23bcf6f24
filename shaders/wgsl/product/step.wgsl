// Ends the product of one recurrent step. `left` holds all the state, by sequence: two hidden
// states that take turns, the final one, the cell state, and what one stage hands to the next.

{# Here a matrix is a direction, a row is a rank, and a group is a unit. #}
{% include "cell.wgsl" %}

fn bias_of(start: u32) -> vec4<f32> {
    return weight(start, BIAS_ROW);
}

fn finish(direction: u32, rank: u32, unit: u32, start: u32, past: vec4<f32>) {
    let sequence = row_number(direction, rank);
    let slot = direction * p.batch + sequence;
    let of_width = slot * p.width + unit;
    let of_units = slot * p.sums_groups + unit;
{% if cell.stage == "Projection" %}
    let h = past.x;
{% else %}
    let given = sums[sum_position(direction, rank, unit)];
{% endif %}
{% if cell.stage == "GruGates" %}
    left[p.cell_state + of_units] = gate(direction, given.x + past.x);
    left[p.handed_on + of_units] = gate(direction, given.y + past.y) * left[p.previous + of_width];
{% elif cell.stage == "GruCandidate" %}
    let h = blend(direction, left[p.cell_state + of_units], given.z + past.z, left[p.previous + of_width]);
{% elif cell.stage in ["Lstm", "LstmUnprojected"] %}
    let next = advance(direction, given, past, weight(start, PEEPHOLE_ROW), 0.0, left[p.cell_state + of_units]);
    left[p.cell_state + of_units] = next.y;
    let h = next.x;
{% elif cell.stage != "Projection" %}
    let h = advance(direction, given, past, vec4(0.0), left[p.previous + of_width], 0.0).x;
{% endif %}
{% if cell.stage == "LstmUnprojected" %}
    left[p.handed_on + of_units] = h;
{% elif cell.stage != "GruGates" %}
    let length = tables[p.lengths + rank];
    write_output(direction, rank, p.step, length, unit, h);
    left[select(p.next, p.last, p.step + 1u == length) + of_width] = h;
{% endif %}
}
