// Ends the product of one step of a compiled recurrence, whose units each need only their own gates.
// `left` holds its states.

{% from "scan/registers.wgsl" import print, load_registers, advance_registers, store_registers %}
{% set first_binding = 5 %}
{% set memory = "left" %}
{% include "scan/operands.wgsl" %}

fn bias_of(start: u32) -> vec4<f32> {
    return weight(start, BIAS_ROW);
}

fn finish(matrix: u32, rank: u32, unit: u32, start: u32, past: vec4<f32>) {
    let sequence = sequence_at(rank);
    let channel = matrix * p.depth + unit;
    let step = p.first_step;
{{ load_registers(scan, "left") }}
{{ advance_registers(scan) }}
{{ print(scan.stores) }}
{{ store_registers(scan, "left") }}
}
