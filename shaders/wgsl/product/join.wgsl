{# Ends a split tile. Each of the SPLIT parts has `per_part` threads, and the threads at the same position in every
   part have shares of the same sums. A line of `nearby` has room for the shares of only `slots` parts, so the parts
   come in rounds, and those of a later round add theirs. With a SPLIT of 8, and 4 slots:

              |<-- per_part -->|
              |     slot 0     |     slot 1     |     slot 2     |     slot 3     |
       line 0 | parts 0 and 4  | parts 1 and 5  | parts 2 and 6  | parts 3 and 7  |  -> part 0 finishes own row 0
       line 1 | parts 0 and 4  | parts 1 and 5  | parts 2 and 6  | parts 3 and 7  |  -> part 1 finishes own row 1
        ...   |<------------------------- joined_places ------------------------->|

   A thread then adds up its position in each slot of a line, from `first_place` on. If there are many slots and
   parts to spare, the line is folded first: part `4 * line + q` adds slots q, q + 4, q + 8 and so on into slot q. #}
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
