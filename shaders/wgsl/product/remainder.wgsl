{# Multiplies the elements from `whole` on, one at a time. #}
    for (var k = whole + thread.part; k < depth; k += SPLIT) {
{% for group in range(own_groups) %}
        let last_weights{{ group }} = matrix_weights(own_weights{{ group }}, k);
{% endfor %}
        let offset = element_offset(k);
{% for row in range(own_rows) %}
        let element{{ row }} = left[start{{ row }} + offset];
{% for group in range(own_groups) %}
        sum{{ row }}_{{ group }} += last_weights{{ group }} * element{{ row }};
{% endfor %}
{% endfor %}
    }
