// One pass of a merge sort of each lane's indices, of which only the best `p.wanted` matter.
//
// A lane is in sorted runs of `p.run` elements. Each thread takes one element, and counts by bisection those of the
// neighbouring run that come before it, which gives its place in the merged run. So no thread waits for another.
// The views are the input, the best values and their indices, which the last pass writes.

{% from "macros.wgsl" import walk %}
{% include "common.wgsl" %}
{% set T = class | lower %}
{% include "ranking.wgsl" %}

@group(0) @binding(1) var<storage, read> x: array<{{ class }}>;
@group(0) @binding(2) var<storage, read_write> y: array<{{ class }}>;
@group(0) @binding(3) var<storage, read_write> picked: array<Int>;
@group(0) @binding(4) var<storage, read> runs: array<u32>;
@group(0) @binding(5) var<storage, read_write> merged: array<u32>;

// Before the first pass, each element is a run in its own place.
fn index_at(lane: u32, place: u32) -> u32 {
    return select(runs[lane * p.length + place], place, p.run == 1u);
}

@compute @workgroup_size({{ threads }})
fn main(
    @builtin(workgroup_id) id: vec3<u32>,
    @builtin(num_workgroups) groups: vec3<u32>,
    @builtin(local_invocation_index) local: u32,
) {
    let thread = linear_group(id, groups) * {{ threads }}u + local;
    let lane = thread / p.slots;
    let slot = p.first_slot + thread % p.slots;
    let kept = min(p.run, p.wanted);
    let own_run = slot / kept;
    let member = slot % kept;
    let place = own_run * p.run + member;
    if lane >= p.count || place >= p.length {
        return;
    }
{{ walk("lane", 3) }}
    let index = index_at(lane, place);
    let value = x[at0 + index * p.stride];

    let neighbour = min((own_run ^ 1u) * p.run, p.length);
    var low = 0u;
    var high = min(kept, p.length - neighbour);
    while low < high {
        let middle = (low + high) / 2u;
        let rival = index_at(lane, neighbour + middle);
        if before(x[at0 + rival * p.stride], rival, value, index) {
            low = middle + 1u;
        } else {
            high = middle;
        }
    }

    let position = member + low;
    if 2u * p.run < p.length {
        merged[lane * p.length + (own_run & ~1u) * p.run + position] = index;
    } else if position < p.wanted {
        y[at1 + position * p.result_stride] = value;
        picked[at2 + position * p.result_stride] = Int(index, 0u);
    }
}
