{# The end of `main` in every staging. #}
    let rows = rows_of(workgroup);
{% for group in range(own_groups) %}
    let bias{{ group }} = bias_of(own_weights{{ group }});
{% endfor %}
{% if tile.split > 1 %}
{% include "product/join.wgsl" %}
{% else %}
{% set at_once = 4 if own_rows >= 16 else 1 %}
    // A few rows are finished in a trip, after which the other sums move up to take their names.
    for (var done = 0u; done < min(OWN_ROWS, rows - tile_start(workgroup)); done += {{ at_once }}u) {
{% for group in range(own_groups) %}
{% for row in range(at_once) %}
        {
            let row = thread.first_row + done + {{ row }}u;
            let group = thread.group + {{ group }}u * ACROSS;
            if (group < p.groups) & (row < rows) {
                let total = with_zeros(sum{{ row }}_{{ group }}) + bias{{ group }};
                finish(thread.matrix, row, p.first_group + group, own_weights{{ group }}, total);
            }
        }
{% endfor %}
{% for row in range(at_once, own_rows) %}
        sum{{ row - at_once }}_{{ group }} = sum{{ row }}_{{ group }};
{% endfor %}
{% endfor %}
    }
{% endif %}
