// A chain of elementwise operators on strided views, such as a copy. Each thread finds its place once, and then
// takes `p.turns` elements along the views' first axis.

{% from "macros.wgsl" import view_word, walk, expression_buffers, evaluate %}
{% include "common.wgsl" %}

{{ expression_buffers(expression, 1) }}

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
{% set views = expression.loads | length + expression.stores | length %}
{% set first = expression.scalars | length %}
{{ walk("index", views, first, 1) }}
{% for view in range(views) %}
    let stride{{ view }} = {{ view_word(first, views, "1u", view + 1) }};
{% endfor %}
    for (var turn = 0u; turn < p.turns; turn++) {
{{ evaluate(expression) }}
{% for view in range(views) %}
        at{{ view }} += stride{{ view }};
{% endfor %}
    }
}
