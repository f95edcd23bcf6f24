{# Ends a split tile. `nearby` has room for the sums of only `slots` parts, so the others add theirs to those. #}
{% set per_part = threads // tile.split %}
{% set slots = joined_places // per_part %}
{% set is_folded = slots >= 16 and tile.split >= 4 * own_rows %}
    // The parts leave their sums in `nearby`, a line for each row. Then each row has a part that finishes it.
    let place = local % {{ joined_places }}u;
{% for round in range(tile.split // slots) %}
{% if round > 0 or tile.staging == "Workgroup" %}
    workgroupBarrier();
{% endif %}
    if local / {{ joined_places }}u == {{ round }}u {
{% for row in range(own_rows) %}
        nearby[{{ row }}][place] {{ "+=" if round > 0 else "=" }} with_zeros(sum{{ row }}_0);
{% endfor %}
    }
{% endfor %}
    workgroupBarrier();
    let first_place = local % {{ per_part }}u;
{% macro add_places(line, first, count, apart) %}
        var total = nearby[{{ line }}][{{ first }}];
{% for other in range(1, count) %}
        total += nearby[{{ line }}][{{ first }} + {{ other * apart }}u];
{% endfor %}
{%- endmacro %}
{% if is_folded %}
    // Four parts for each row first add up a quarter each.
    if thread.part < 4u * OWN_ROWS {
        let line = thread.part / 4u;
        let quarter = first_place + thread.part % 4u * {{ per_part }}u;
{{ add_places("line", "quarter", slots // 4, 4 * per_part) }}
        nearby[line][quarter] = total;
    }
    workgroupBarrier();
{% endif %}
    for (var own = thread.part; own < OWN_ROWS; own += SPLIT) {
{{ add_places("own", "first_place", 4 if is_folded else slots, per_part) }}
        let row = thread.first_row + own;
        if (thread.group < p.groups) & (row < rows) {
            finish(thread.matrix, row, p.first_group + thread.group, own_weights0, total + bias0);
        }
    }
