// The rows are taken in bands of LANES. Each lane of a subgroup loads the elements of one row of a
// band, and broadcasts them to the others. All lanes must be at the same `k`, so SPLIT is 1.

{% set lanes = [subgroup, tile.rows] | min %}
{% set bands = range(tile.rows // lanes) %}
const LANES = {{ lanes }}u;

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) workgroup: vec3<u32>,
    @builtin(local_invocation_index) local: u32,
    @builtin(subgroup_invocation_id) own_lane: u32,
) {
{% include "product/begin.wgsl" %}
{% for band in bands %}
    let start{{ band }} = row_start(thread.matrix, thread.first_row + {{ band }}u * LANES + own_lane % LANES);
{% endfor %}

    // Four elements to a trip, because a software driver stores every sum at the end of each.
    let whole = depth & ~3u;
    for (var k = 0u; k < whole; k += 4u) {
{% for ahead in range(4) %}
        let weights{{ ahead }} = matrix_weights(own_weights0, k + {{ ahead }}u);
        let offset{{ ahead }} = element_offset(k + {{ ahead }}u);
{% endfor %}
{% for band in bands %}
        {
            let element0 = left[start{{ band }} + offset0];
            let element1 = left[start{{ band }} + offset1];
            let element2 = left[start{{ band }} + offset2];
            let element3 = left[start{{ band }} + offset3];
{% for lane in range(lanes) %}
{% set row = band * lanes + lane %}
            sum{{ row }}_0 += weights0 * subgroupBroadcast(element0, {{ lane }}u);
            sum{{ row }}_0 += weights1 * subgroupBroadcast(element1, {{ lane }}u);
            sum{{ row }}_0 += weights2 * subgroupBroadcast(element2, {{ lane }}u);
            sum{{ row }}_0 += weights3 * subgroupBroadcast(element3, {{ lane }}u);
{% endfor %}
        }
{% endfor %}
    }
    for (var k = whole; k < depth; k++) {
        let last_weights = matrix_weights(own_weights0, k);
        let offset = element_offset(k);
{% for band in bands %}
        let element{{ band }} = left[start{{ band }} + offset];
{% for lane in range(lanes) %}
        sum{{ band * lanes + lane }}_0 += last_weights * subgroupBroadcast(element{{ band }}, {{ lane }}u);
{% endfor %}
{% endfor %}
    }

{% include "product/end.wgsl" %}
}
