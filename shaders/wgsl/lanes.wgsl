// Functions of one axis. A team of `p.team` threads shares each lane; with short lanes a team is one thread.
// The views are the input, the result, and then the indices, or a second factor and a bias.

{% from "macros.wgsl" import walk %}
{% include "common.wgsl" %}
{% set T = class | lower %}
{% set picks = function == "Pick" %}

@group(0) @binding(1) var<storage, read> x: array<{{ class }}>;
@group(0) @binding(2) var<storage, read_write> y: array<{{ class }}>;
{% if picks %}
@group(0) @binding(3) var<storage, read_write> picked: array<Int>;
{% elif function == "Dot" %}
@group(0) @binding(3) var<storage, read> factors: array<{{ class }}>;
@group(0) @binding(4) var<storage, read> bias: array<{{ class }}>;
{% endif %}
{% if tabled %}
@group(0) @binding({{ 5 if function == "Dot" else 3 }}) var<storage, read> tables: array<u32>;
{% endif %}

const THREADS = {{ threads }}u;

var<workgroup> partial: array<{{ class }}, THREADS>;
var<workgroup> partial_index: array<u32, THREADS>;

fn element(start: u32, k: u32) -> {{ class }} {
    return x[start + {{ "tables[p.offsets + k]" if tabled else "k * p.stride" }}];
}

{# Runs the caller on this thread's elements, eight to a trip: one driver ends a thread's loops at 65,535 trips. #}
{% macro each(first="member", end="length", step="p.team") %}
    for (var base = {{ first }}; base < {{ end }}; base += 8u * {{ step }}) {
{% for turn in range(8) %}
        {
            let k = base + {{ turn }}u * {{ step }};
            if k < {{ end }} {
                let value = element(at0, k);
                {{ caller() }}
            }
        }
{% endfor %}
    }
{% endmacro %}

{% for name in ["add", "mul", "max", "min"] %}
fn team_{{ name }}(local: u32, own: {{ class }}) -> {{ class }} {
    if p.team == 1u {
        return own;
    }
    workgroupBarrier();
    partial[local] = own;
    for (var half = p.team / 2u; half > 0u; half /= 2u) {
        workgroupBarrier();
        if (local & (p.team - 1u)) < half {
            partial[local] = {{ name }}_{{ T }}(partial[local], partial[local + half]);
        }
    }
    workgroupBarrier();
    return partial[local & ~(p.team - 1u)];
}
{% endfor %}

{% if picks %}
{% include "ranking.wgsl" %}
{% endif %}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3<u32>,
    @builtin(num_workgroups) groups: vec3<u32>,
    @builtin(local_invocation_index) local: u32,
) {
    // Spare threads get an empty lane, because they must still reach the barriers.
    let lane = linear_group(id, groups) * (THREADS / p.team) + local / p.team;
    let member = local & (p.team - 1u);
    let length = select(0u, p.length, lane < p.count);
    let leads = (member == 0u) & (lane < p.count);
{{ walk("min(lane, p.count - 1u)", 4 if function == "Dot" else 3 if picks else 2) }}
    let start = {{ T }}_from_words(vec2(p.start_low, p.start_high));

{% if function == "Reduce" %}
    var total = start;
    {% call each() %}total = {{ combine }}_{{ T }}(total, value);{% endcall +%}
    total = team_{{ combine }}(local, total);
    if leads {
        y[at1] = {{ "div_float(total, f32(p.divisor))" if T == "float" and combine == "add" else "total" }};
    }
{% elif function == "Dot" %}
    var total = start;
    {% call each() %}total = add_{{ T }}(total, mul_{{ T }}(value, factors[at2 + k * p.factor_stride]));{% endcall +%}
    total = team_add(local, total);
    if leads {
        y[at1] = add_{{ T }}(total, bias[at3]);
    }
{% elif function == "CumSum" %}
{# Always adds: only `Reduce` reads `combine`. #}
    let share = (p.length + p.team - 1u) / p.team;
    let end = min(length, (member + 1u) * share);
    var total = start;
    if p.team > 1u {
        var own = start;
        {% call each("member * share", "end", "1u") %}own = add_{{ T }}(own, value);{% endcall +%}
        partial[local] = own;
        workgroupBarrier();
        for (var earlier = local - member; earlier < local; earlier++) {
            total = add_{{ T }}(total, partial[earlier]);
        }
    }
    {% call each("member * share", "end", "1u") %}total = add_{{ T }}(total, value); y[at1 + k * p.result_stride] = total;{% endcall +%}
{% elif function == "Normalize" %}
    var sum = 0.0;
    {% call each() %}sum += value;{% endcall +%}
    let mean = div_float(team_add(local, sum), f32(p.length));
    sum = 0.0;
    {% call each() %}sum += (value - mean) * (value - mean);{% endcall +%}
    let scale = 1.0 / sqrt(team_add(local, sum) / f32(p.length) + start);
    {% call each() %}y[at1 + k * p.result_stride] = (value - mean) * scale;{% endcall +%}
{% elif picks %}
    // Each turn finds the best element that comes after the one picked before.
    var previous_index = NONE;
    if p.first_turn > 0u {
        previous_index = picked[at2 + (p.first_turn - 1u) * p.result_stride].x;
    }
    for (var turn = p.first_turn; turn < p.end_turn; turn++) {
        let previous = element(at0, min(previous_index, p.length - 1u));
        var best = start;
        var best_index = NONE;
        {% call each() %}if ((turn == 0u) | before(previous, previous_index, value, k)) & before(value, k, best, best_index) { best = value; best_index = k; }{% endcall +%}
        if p.team > 1u {
            workgroupBarrier();
            partial[local] = best;
            partial_index[local] = best_index;
            for (var half = p.team / 2u; half > 0u; half /= 2u) {
                workgroupBarrier();
                let rival = local + half;
                if member < half && before(partial[rival], partial_index[rival], partial[local], partial_index[local]) {
                    partial[local] = partial[rival];
                    partial_index[local] = partial_index[rival];
                }
            }
            workgroupBarrier();
            best = partial[local - member];
            best_index = partial_index[local - member];
        }
        if leads {
            y[at1 + turn * p.result_stride] = best;
            picked[at2 + turn * p.result_stride] = Int(best_index, 0u);
        }
        previous_index = best_index;
    }
{% elif function in ["Softmax", "LogSoftmax"] %}
    var largest = -infinity();
    {% call each() %}largest = max_float(largest, value);{% endcall +%}
    largest = team_max(local, largest);
    var sum = 0.0;
    {% call each() %}sum += exp_float(value - largest);{% endcall +%}
    sum = team_add(local, sum);
{% if function == "LogSoftmax" %}
    let shift = log_float(sum);
    {% call each() %}y[at1 + k * p.result_stride] = (value - largest) - shift;{% endcall +%}
{% else %}
    {% call each() %}y[at1 + k * p.result_stride] = exp_float(value - largest) / sum;{% endcall +%}
{% endif %}
{% else %}
    {{ a_branch_for_this_function_is_missing }}
{% endif %}
}
