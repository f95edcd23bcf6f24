// The threads together copy a slab of the rows into workgroup memory, and then each multiplies its
// TURNS elements of every row.

{% set turns = 8 if tile.split > 2 else 16 %}
{% set loads = range((tile.rows * turns + tile.width - 1) // tile.width) %}
const TURNS = {{ turns }}u;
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
{% for row in range(tile.rows) %}
    var sum{{ row }} = Sum();
{% endfor %}
{% for load in loads %}
    let start{{ load }} = row_start(thread.matrix, thread.first_row + (local + {{ load }}u * THREADS) / SLAB);
{% endfor %}

    for (var base = 0u; base < p.depth; base += SLAB) {
        workgroupBarrier();
{% for load in loads %}
        stage(local + {{ load }}u * THREADS, start{{ load }}, base);
{% endfor %}
        workgroupBarrier();
{% for turn in range(turns) %}
        {
            let own = thread.part * TURNS + {{ turn }}u;
            let loaded = matrix_weights(thread, min(base + own, p.depth - 1u));
            let own_weights = select(Sum(), loaded, base + own < p.depth);
{% for row in range(tile.rows) %}
            sum{{ row }} += own_weights * staged[{{ row }}u * SLAB + own];
{% endfor %}
        }
{% endfor %}
    }

{% include "product/finish_rows.wgsl" %}
}
