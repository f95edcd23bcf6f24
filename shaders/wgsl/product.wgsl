// The one tiled product behind MatMul, convolution and the recurrent layers.
//
// A thread multiplies one group of packed weights by `tile.rows` rows, so each weight that it loads is used that
// often. The rows are read where they lie: `tables` gives each one's position and number and, for a convolution,
// the offset of each of its elements. `tile.split` threads share the inner dimension, which keeps a large GPU busy
// at a small batch. The third dimension of the dispatch is the matrix: a direction, a group, or one of a stack.

{% from "macros.wgsl" import cell as view_word, walk, expression_buffers, evaluate %}
{% include "common.wgsl" %}
{% include "weights.wgsl" %}
{% set R = tile.rows %}
{% set threads = tile.width * tile.split %}
{% set swizzle = "." ~ components %}
{% set Sum = "f32" if components | length == 1 else "vec" ~ components | length ~ "<f32>" %}

@group(0) @binding(4) var<storage, {{ "read_write" if cell else "read" }}> left: array<f32>;

fn row_entry(matrix: u32, row: u32, word: u32) -> u32 {
    return tables[p.row_table + matrix * p.row_table_stride + 2u * min(row, p.rows - 1u) + word];
}

fn row_start(matrix: u32, row: u32) -> u32 {
    return p.left + matrix * p.left_stride + row_entry(matrix, row, 0u);
}

fn offset(k: u32) -> u32 {
    return {{ "tables[p.offsets + k]" if tabled else "k * p.depth_stride" }};
}

{% if cell %}
{% include "step.wgsl" %}
{% else %}
{{ expression_buffers(expression, 5) }}

fn finish(matrix: u32, row: u32, group: u32, start: u32, own: vec4<f32>) {
    // A long inner dimension takes several dispatches, and so does a recurrent layer.
    var total = own;
    if p.continues == 1u {
        total += sums[sum_position(matrix, row, group)];
    }
    if p.finishes == 0u {
        sums[sum_position(matrix, row, group)] = total;
        return;
    }
{% set views = expression.loads | length + expression.stores | length %}
{% set first = expression.scalars | length %}
{% if views > 0 %}
    // The innermost axis of the views is the column.
{{ walk("row_entry(matrix, row, 1u)", views, first, 1) }}
{% for view in range(views) %}
    let column_stride{{ view }} = {{ view_word(first, views, "1u", view + 1) }};
    at{{ view }} += 4u * group * column_stride{{ view }};
{% endfor %}
{% for column in range(4) %}
    if 4u * group + {{ column }}u < p.columns {
        let product = total[{{ column }}];
{{ evaluate(expression) }}
    }
{% for view in range(views) %}
    at{{ view }} += column_stride{{ view }};
{% endfor %}
{% endfor %}
{% endif %}
}
{% endif %}

{% if tile.staging == "Workgroup" %}
{% set depth = 8 * tile.split if tile.split > 2 else 16 * tile.split %}
var<workgroup> staged: array<f32, {{ R * depth }}>;
{% endif %}
{% if tile.split > 1 %}
var<workgroup> partial: array<{{ Sum }}, {{ threads }}>;
{% endif %}

@compute @workgroup_size({{ threads }})
fn main(
    @builtin(workgroup_id) id: vec3<u32>,
    @builtin(local_invocation_index) local: u32,
{% if tile.staging == "Subgroup" %}
    @builtin(subgroup_invocation_id) sublane: u32,
{% endif %}
) {
    let part = {{ "local / " ~ tile.width ~ "u" if tile.split > 1 else "0u" }};
    let group = id.x * {{ tile.width }}u + local % {{ tile.width }}u;
    let matrix = p.first_matrix + id.z;
    let first_row = p.first_row + id.y * {{ R }}u;
    // Spare threads repeat the last group and row, because they must still take part in the staging.
    let start = group_start(id.z, min(group, p.groups - 1u));
{% for r in range(R) %}
    var sum{{ r }} = {{ Sum }}();
{% endfor %}

{% if tile.staging != "Workgroup" %}
    // With subgroups, each lane loads one row's element for all the others.
{% set L = [subgroup, R] | min if tile.staging == "Subgroup" else 1 %}
{% for j in range(R // L) %}
    let row{{ j }} = row_start(matrix, first_row + {{ j * L }}u{{ " + sublane % " ~ L ~ "u" if L > 1 }});
{% endfor %}
    // Four elements to a trip, and then the rest: a software driver stores every sum at the end of each trip.
    let whole = p.depth & ~3u;
{% for U, first, end in [[4, "4u * part", "whole"], [1, "whole + part", "p.depth"]] %}
    for (var k = {{ first }}; k < {{ end }}; k += {{ U * tile.split }}u) {
{% for u in range(U) %}
        let w{{ u }} = weight(start, MATRIX_ROW + k + {{ u }}u){{ swizzle }};
        let at{{ u }} = offset(k + {{ u }}u);
{% endfor %}
{% for j in range(R // L) %}
{% for u in range(U) %}
        let x{{ j }}_{{ u }} = left[row{{ j }} + at{{ u }}];
{% endfor %}
{% for l in range(L) %}
{% for u in range(U) %}
{% set x = "x" ~ j ~ "_" ~ u %}
        sum{{ j * L + l }} += w{{ u }} * {{ "subgroupBroadcast(" ~ x ~ ", " ~ l ~ "u)" if L > 1 else x }};
{% endfor %}
{% endfor %}
{% endfor %}
    }
{% endfor %}
{% else %}
{% set loads = (R * depth + threads - 1) // threads %}
{% for load in range(loads) %}
    let row{{ load }} = row_start(matrix, first_row + (local + {{ load * threads }}u) / {{ depth }}u);
{% endfor %}
    for (var base = 0u; base < p.depth; base += {{ depth }}u) {
        workgroupBarrier();
{% for load in range(loads) %}
        if local + {{ load * threads }}u < {{ R * depth }}u {
            let k = base + (local + {{ load * threads }}u) % {{ depth }}u;
            staged[local + {{ load * threads }}u] = select(0.0, left[row{{ load }} + offset(min(k, p.depth - 1u))], k < p.depth);
        }
{% endfor %}
        workgroupBarrier();
{% for turn in range(depth // tile.split) %}
        {
            let own = part * {{ depth // tile.split }}u + {{ turn }}u;
            let loaded = weight(start, MATRIX_ROW + min(base + own, p.depth - 1u)){{ swizzle }};
            let w = select({{ Sum }}(), loaded, base + own < p.depth);
{% for r in range(R) %}
            sum{{ r }} += w * staged[{{ r * depth }}u + own];
{% endfor %}
        }
{% endfor %}
    }
{% endif %}

    let bias = {{ "weight(start, BIAS_ROW)" if cell else "select(weight(start, BIAS_ROW), vec4(0.0), p.continues == 1u)" }};
    // A few rows to a trip, after which the sums move up: indexing them would take them out of the registers.
{% set few = 4 if R >= 16 else 1 %}
    for (var done = 0u; done < min({{ R }}u, p.rows - first_row); done += {{ few }}u) {
{% for r in range(few) %}
{% if tile.split > 1 %}
        workgroupBarrier();
        partial[local] = sum{{ r }};
        workgroupBarrier();
{% endif %}
        if (group < p.groups) & (first_row + done + {{ r }}u < p.rows) & (part == (done + {{ r }}u) % {{ tile.split }}u) {
{% if tile.split > 1 %}
            let sum = {% for other in range(tile.split) %}{{ " + " if other }}partial[local % {{ tile.width }}u + {{ other * tile.width }}u]{% endfor %};
{% else %}
            let sum = sum{{ r }};
{% endif %}
            var total = bias;
{% for component in components %}
            total.{{ component }} += sum{{ "[" ~ loop.index0 ~ "]" if components | length > 1 }};
{% endfor %}
            finish(matrix, first_row + done + {{ r }}u, p.first_group + group, start, total);
        }
{% endfor %}
{% for r in range(few, R) %}
        sum{{ r - few }} = sum{{ r }};
{% endfor %}
    }
}
