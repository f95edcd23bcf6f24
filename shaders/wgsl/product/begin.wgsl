{# The start of `main` in every staging. #}
{% if stacked %}
    if tile_start(workgroup) >= rows_of(workgroup) {
        return;
    }
{% endif %}
    let thread = locate(workgroup, local);
    let depth = depth_of(workgroup);
{% for group in range(own_groups) %}
    let own_weights{{ group }} = weights_of(workgroup, thread.group + {{ group }}u * ACROSS);
{% for row in range(own_rows) %}
    var sum{{ row }}_{{ group }} = Sum();
{% endfor %}
{% endfor %}
