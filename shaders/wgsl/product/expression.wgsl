// Ends a product with an elementwise expression, or stores its sums for a later dispatch: a long
// inner dimension takes several, and so does a recurrent layer.

{% from "macros.wgsl" import view_word, walk, expression_buffers, evaluate %}
{% set views = expression.loads | length + expression.stores | length %}
{% set first_view = expression.scalars | length %}
{{ expression_buffers(expression, 5) }}

fn bias_of(start: u32) -> vec4<f32> {
    return select(weight(start, BIAS_ROW), vec4(0.0), p.continues == 1u);
}

fn finish(matrix: u32, row: u32, group: u32, start: u32, own: vec4<f32>) {
    var total = own;
    if p.continues == 1u {
        total += sums[sum_position(matrix, row, group)];
    }
    if p.finishes == 0u {
        sums[sum_position(matrix, row, group)] = total;
        return;
    }
{% if views > 0 %}
    // The innermost axis of the views is the column.
{{ walk("row_number(matrix, row)", views, first_view, 1) }}
{% for view in range(views) %}
    let column_stride{{ view }} = {{ view_word(first_view, views, "1u", view + 1) }};
    at{{ view }} += 4u * group * column_stride{{ view }};
{% endfor %}
{% for column in range(4) %}
    if 4u * group + {{ column }}u < p.columns {
        let product = total[{{ column }}];
{{ evaluate(expression) }}
    }
{% for view in range(views) %}
    at{{ view }} += column_stride{{ view }};
{% endfor %}
{% endfor %}
{% endif %}
}
