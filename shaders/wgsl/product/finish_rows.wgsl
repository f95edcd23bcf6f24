{# The end of `main` in every staging. #}
{% set at_once = 4 if tile.rows >= 16 else 1 %}
    // A few rows are finished in a trip, after which the other sums move up to take their names.
    let bias = bias_of(thread);
    for (var done = 0u; done < min(ROWS, p.rows - tile_start(workgroup)); done += {{ at_once }}u) {
{% for row in range(at_once) %}
        {
            let own = done + {{ row }}u;
            let row = thread.first_row + own;
{% if tile.split > 1 %}
            workgroupBarrier();
            partial[local] = sum{{ row }};
            workgroupBarrier();
{% endif %}
            if (thread.group < p.groups) & (row < p.rows) & (thread.part == own % SPLIT) {
                let total = with_bias({{ "joined(local)" if tile.split > 1 else "sum" ~ row }}, bias);
                finish(thread.matrix, row, p.first_group + thread.group, thread.weights, total);
            }
        }
{% endfor %}
{% for row in range(at_once, tile.rows) %}
        sum{{ row - at_once }} = sum{{ row }};
{% endfor %}
    }
