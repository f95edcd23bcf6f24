// Many steps of a recurrence whose channels are independent. A thread owns one channel of one sequence, and
// keeps its part of the states in registers.
//
// If each register's next value is `slope * itself + offset`, so is its value after a chunk of steps. Then
// one dispatch can summarise all chunks at once, and a second can run them all at once.

{% from "scan/registers.wgsl" import print, load_registers, advance_registers, store_registers %}
{% include "common.wgsl" %}

@group(0) @binding(1) var<storage, read> tables: array<u32>;
@group(0) @binding(2) var<storage, read_write> state: array<f32>;
{% set first_binding = 3 %}
{% set memory = "state" %}
{% include "scan/operands.wgsl" %}

const CHANNELS = {{ scan.channels }}u;
const THREADS = {{ threads }}u;

// Where the slope of a chunk is. Its offset is CHANNELS further on.
fn summary(slot: u32, index: u32, channel: u32) -> u32 {
    return p.scratch + 2u * (slot * {{ scan.registers | length }}u + index) * CHANNELS + channel;
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3<u32>,
    @builtin(num_workgroups) groups: vec3<u32>,
    @builtin(local_invocation_index) local: u32,
) {
    let group = linear_group(id, groups);
{% if scan.channels % threads == 0 %}
    // What follows from the workgroup alone is loaded once for all its threads.
    let slot = group / (CHANNELS / THREADS);
    let first_channel = group % (CHANNELS / THREADS) * THREADS;
    let channel = first_channel + local;
{% else %}
    let slot = (group * THREADS + local) / CHANNELS;
    let channel = (group * THREADS + local) % CHANNELS;
{% endif %}
    if slot >= p.live * p.chunks {
        return;
    }
    let chunk = slot % p.chunks;
    let sequence = sequence_at(slot / p.chunks);
    let end = min(p.end_step, sequence.length);
    let own_start = p.first_step + chunk * p.chunk_steps;
    let own_end = min(own_start + p.chunk_steps, end);
    if own_start >= end {
        return;
    }
    var start = own_start;
{% if sweep == "Summaries" %}
{{ print(scan.setup) }}
{% for register in scan.registers %}
    var r{{ loop.index0 }} = 0.0;
    var slope{{ loop.index0 }} = 1.0;
{% endfor %}
{% else %}
{{ load_registers(scan, "state") }}
{% endif %}
{% if sweep == "Chunks" %}
    // A chunk that amplifies its state could overflow or cancel where its steps do not. From the first such
    // chunk on, the thread takes every step itself.
    start = p.first_step;
    for (var earlier = slot - chunk; earlier < slot; earlier++) {
        var is_sound = true;
{% for register in scan.registers %}
{% set k = loop.index0 %}
        let slope{{ k }} = state[summary(earlier, {{ k }}u, channel)];
        let after{{ k }} = slope{{ k }} * r{{ k }} + state[summary(earlier, {{ k }}u, channel) + CHANNELS];
        is_sound = is_sound & (magnitude_bits(slope{{ k }}) <= magnitude_bits(1.0)) & is_finite(after{{ k }});
{% endfor %}
        if !is_sound {
            break;
        }
{% for register in scan.registers %}
        r{{ loop.index0 }} = after{{ loop.index0 }};
{% endfor %}
        start += p.chunk_steps;
    }
{% endif %}

    for (var step = start; step < own_end; step++) {
{{ advance_registers(scan) }}
{% if sweep == "Summaries" %}
{% for register in scan.registers %}
    slope{{ loop.index0 }} *= {{ register.slope }};
{% endfor %}
{% else %}
    if {{ "step >= own_start" if sweep == "Chunks" else "true" }} {
{{ print(scan.stores) }}
    }
{% endif %}
    }

{% if sweep == "Summaries" %}
{% for register in scan.registers %}
    state[summary(slot, {{ loop.index0 }}u, channel)] = slope{{ loop.index0 }};
    state[summary(slot, {{ loop.index0 }}u, channel) + CHANNELS] = r{{ loop.index0 }};
{% endfor %}
{% else %}
    if own_end < end {
        return;
    }
{{ store_registers(scan, "state") }}
{% endif %}
}
