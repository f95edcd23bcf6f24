// A chain of elementwise operators on strided views, one thread for each element. Copies and fills are the
// shortest such chains.

{% from "macros.wgsl" import walk, expression_buffers, evaluate %}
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
{{ walk("index", expression.loads | length + expression.stores | length, expression.scalars | length) }}
{{ evaluate(expression) }}
}
