// Steps of any recurrence. A workgroup owns one sequence. Its threads share the elements of each value that
// is stored, and meet at a barrier before they read it. If other dispatches make the step's products, they
// are in `sums`, and a dispatch of this kernel runs only from one product to the next.

{% from "scan/registers.wgsl" import print %}
{% include "common.wgsl" %}

@group(0) @binding(1) var<storage, read> tables: array<u32>;
@group(0) @binding(2) var<storage, read> sums: array<f32>;
@group(0) @binding(3) var<storage, read_write> state: array<f32>;
{% set first_binding = 4 %}
{% set memory = "state" %}
{% include "scan/operands.wgsl" %}

const THREADS = {{ team }}u;

var<workgroup> nearby: array<f32, {{ [scan.nearby_floats, 1] | max }}>;

fn advance(rank: u32, sequence: Sequence, local: u32, step: u32, before: u32, after: u32) {
{{ print(scan.lines) }}
}

fn look_ahead(rank: u32, sequence: Sequence, local: u32, step: u32, before: u32) {
{{ print(scan.ahead) }}
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let sequence = sequence_at(id.x);
    var before = p.previous;
    for (var step = p.first_step; step < min(p.end_step, sequence.length); step++) {
        let goes_on = step + 1u < sequence.length;
        let after = select(p.last, p.previous + p.next - before, goes_on);
        advance(id.x, sequence, local, step, before + sequence.record, after + sequence.record);
        before = after;
        if {{ "goes_on" if scan.ahead else "step + 1u < p.end_step" }} {
            workgroupBarrier();
            storageBarrier();
            look_ahead(id.x, sequence, local, step + 1u, before + sequence.record);
        }
    }
}
