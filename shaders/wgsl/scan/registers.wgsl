{# The parts of a `ChannelStep`, for each kernel that runs one. Its registers are r0, r1, ... #}
{% macro print(lines) %}
{% for line in lines %}
    {{ line }}
{% endfor %}
{% endmacro %}

{% macro load_registers(scan, memory) %}
{{ print(scan.setup) }}
{% for register in scan.registers %}
    var r{{ loop.index0 }} = {{ memory }}[p.previous + sequence.record + {{ register.position }}];
{% endfor %}
{% endmacro %}

{% macro advance_registers(scan) %}
{% for register in scan.registers %}
    let {{ register.name }} = r{{ loop.index0 }};
{% endfor %}
{{ print(scan.lines) }}
{% for register in scan.registers %}
    r{{ loop.index0 }} = {{ register.next }};
{% endfor %}
{% endmacro %}

{% macro store_registers(scan, memory) %}
    let record = final_record(sequence);
{% for register in scan.registers %}
    if {{ register.is_owner }} { {{ memory }}[record + {{ register.position }}] = r{{ loop.index0 }}; }
{% endfor %}
{% endmacro %}
