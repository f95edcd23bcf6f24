{# Strided views. Each row of `p.words` from `first` on has one word for itself and one for each view: first the
   rank and the views' offsets, then each axis's size and their strides, innermost first. Negative strides wrap. #}
{% macro view_word(first, views, row, column) -%}
p.words[{{ first }}u + ({{ row }}) * {{ views // 4 + 1 }}u + {{ column // 4 }}u][{{ column % 4 }}]
{%- endmacro %}

{# Declares at0, at1, ...: each view's position at a row-major index over its axes from `skip` on. #}
{% macro walk(index, views, first=0, skip=0) %}
{% for view in range(views) %}
    var at{{ view }} = {{ view_word(first, views, "0u", view + 1) }};
{% endfor %}
    var rest = {{ index }};
    let rank = {{ view_word(first, views, "0u", 0) }};
    for (var axis = {{ skip + 1 }}u; axis < rank; axis++) {
        let size = {{ view_word(first, views, "axis", 0) }};
        let outer = rest / size;
        let own = rest - outer * size;
        rest = outer;
{% for view in range(views) %}
        at{{ view }} += own * {{ view_word(first, views, "axis", view + 1) }};
{% endfor %}
    }
    // The outermost axis needs no division, and is often the only one.
{% for view in range(views) %}
    at{{ view }} += rest * {{ view_word(first, views, "rank", view + 1) }};
{% endfor %}
{% endmacro %}

{# The error word. The first failure of a call wins, because dispatches run in order. #}
{% macro status(binding) %}
@group(0) @binding({{ binding }}) var<storage, read_write> status: array<atomic<u32>, 4>;

fn fail(value: Int) {
    if atomicMax(&status[0], ~p.fault) == 0u {
        atomicStore(&status[2], value.x);
        atomicStore(&status[3], value.y);
    }
}
{% endmacro %}

{# The buffers of an expression's operands and results. #}
{% macro expression_buffers(expression, first_binding) %}
{% for class in expression.loads %}
@group(0) @binding({{ first_binding + loop.index0 }}) var<storage, read> in{{ loop.index0 }}: array<{{ class }}>;
{% endfor %}
{% set first_result = first_binding + expression.loads | length %}
{% for store in expression.stores %}
@group(0) @binding({{ first_result + loop.index0 }}) var<storage, read_write> out{{ loop.index0 }}: array<{{ store[0] }}>;
{% endfor %}
{% if expression.can_fail %}
{{ status(first_result + expression.stores | length) }}
{% endif %}
{% endmacro %}

{# Computes an expression at the positions at0, at1, ... #}
{% macro evaluate(expression) %}
{% for class in expression.scalars %}
    let s{{ loop.index0 }} = {{ class | lower }}_from_words(p.words[{{ loop.index0 }}].xy);
{% endfor %}
{% for class in expression.loads %}
    let x{{ loop.index0 }} = in{{ loop.index0 }}[at{{ loop.index0 }}];
{% endfor %}
{% for line in expression.lines %}
    {{ line }}
{% endfor %}
{% for store in expression.stores %}
    out{{ loop.index0 }}[at{{ expression.loads | length + loop.index0 }}] = {{ store[1] }};
{% endfor %}
{% endmacro %}
