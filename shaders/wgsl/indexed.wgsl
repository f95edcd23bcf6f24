// Gathers from a table, or scatters into it. The views are the table at the start of its window, the indices, and
// the other tensor. A thread applies its lane's indices in order, so the last update wins.

{% from "macros.wgsl" import walk, status %}
{% include "common.wgsl" %}

@group(0) @binding(1) var<storage, {{ "read_write" if scatters else "read" }}> table: array<{{ class }}>;
@group(0) @binding(2) var<storage, read> indices: array<Int>;
@group(0) @binding(3) var<storage, {{ "read" if scatters else "read_write" }}> other: array<{{ class }}>;
{{ status(4) }}

@compute @workgroup_size({{ threads }})
fn main(
    @builtin(workgroup_id) id: vec3<u32>,
    @builtin(num_workgroups) groups: vec3<u32>,
    @builtin(local_invocation_index) local: u32,
) {
    let index = linear_group(id, groups) * {{ threads }}u + local;
    if index >= p.count {
        return;
    }
{{ walk("index", 3) }}
    for (var turn = 0u; turn < p.turns; turn++) {
        let given = indices[at1 + turn * p.index_stride];
        let resolved = select(given, add_int(given, Int(p.size, 0u)), int_is_negative(given));
        if resolved.y != 0u || resolved.x >= p.size {
            fail(given);
        } else if resolved.x - p.window_start < p.window_size {
            let place = at0 + (resolved.x - p.window_start) * p.table_stride;
{% if not scatters %}
            other[at2] = table[place];
{% elif combine %}
            let held = table[place];
            let update = other[at2 + turn * p.other_stride];
            table[place] = {{ combine }};
{% else %}
            table[place] = other[at2 + turn * p.other_stride];
{% endif %}
        }
    }
}
