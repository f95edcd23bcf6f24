// Ends the product of one wave through a stack of layers, in which each is a step behind the one below. A
// matrix is a layer. The state has a row for each sequence, with the top layer first, so a layer's own hidden
// state is followed by its input. Only the lowest has its input's product in `sums`.

{% include "cell.wgsl" %}

fn bias_of(start: u32) -> vec4<f32> {
    return weight(start, BIAS_ROW);
}

fn finish(layer: u32, rank: u32, unit: u32, start: u32, past: vec4<f32>) {
    let own = (row_number(layer, rank) * p.layers + p.layers - 1u - layer) * p.width + unit;
{# `past.w` is the half that comes from the input. #}
    // A GRU keeps the two halves of its candidate apart.
    var given = vec4(0.0, 0.0, {{ "past.w" if cell.stage == "Gru" else "0.0" }}, 0.0);
    if layer == 0u {
        given = sums[sum_position(0u, rank, unit)];
    }
{% if cell.stage == "Lstm" %}
    let next = advance(0u, given, past, weight(start, PEEPHOLE_ROW), 0.0, left[p.cell_state + own]);
    left[p.cell_state + own] = next.y;
{% else %}
    let next = advance(0u, given, past, vec4(0.0), left[p.previous + own], 0.0);
{% endif %}
    left[p.next + own] = next.x;
    let step = p.wave - layer;
    let length = tables[p.lengths + rank];
    if step + 1u == length {
        left[p.last + own] = next.x;
    }
    if layer + 1u == p.layers {
        write_output(0u, rank, step, length, unit, next.x);
    }
}
