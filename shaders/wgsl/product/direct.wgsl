// Each thread loads every row's elements itself.

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3<u32>, @builtin(local_invocation_index) local: u32) {
{% include "product/begin.wgsl" %}
{% for row in range(tile.rows) %}
    let start{{ row }} = row_start(thread.matrix, thread.first_row + {{ row }}u);
{% endfor %}

    // Four elements to a trip, because a software driver stores every sum at the end of each.
    let whole = depth & ~3u;
    for (var k = 4u * thread.part; k < whole; k += 4u * SPLIT) {
{% for ahead in range(4) %}
        let weights{{ ahead }} = matrix_weights(own_weights0, k + {{ ahead }}u);
        let offset{{ ahead }} = element_offset(k + {{ ahead }}u);
{% endfor %}
{% for row in range(tile.rows) %}
        {
            let elements = vec4(
                left[start{{ row }} + offset0],
                left[start{{ row }} + offset1],
                left[start{{ row }} + offset2],
                left[start{{ row }} + offset3],
            );
            sum{{ row }}_0 += weights0 * elements.x;
            sum{{ row }}_0 += weights1 * elements.y;
            sum{{ row }}_0 += weights2 * elements.z;
            sum{{ row }}_0 += weights3 * elements.w;
        }
{% endfor %}
    }
{% include "product/remainder.wgsl" %}

{% include "product/end.wgsl" %}
}
