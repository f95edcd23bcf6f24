// The threads together copy a slab of the operands into `nearby`, and each multiplies 8 rows by its groups over
// 8 elements of that slab. The next slab is loaded meanwhile.
//
// `nearby` has 8 lines. A place in one holds four floats: a quad of a row's elements, or a group of weights. With
// two bands and a SPLIT of 2, a slab has 16 elements of each of 16 rows, and lies like this:
//
//            |<---------------------- ROW_PLACES ----------------------->|<----- WEIGHT_PLACES ----->|
//            |    band 0: QUADS places    |            band 1            | WIDTH groups for each part|
//            |   part 0    |    part 1    |    part 0    |    part 1     |   part 0    |   part 1    |
//     line 0 | row 0, 0..8 | row 0, 8..16 | row  8, 0..8 | row  8, 8..16 |  element 0  | element  8  |
//     line 1 | row 1, 0..8 | row 1, 8..16 | row  9, 0..8 | row  9, 8..16 |  element 1  | element  9  |
//      ...
//     line 7 | row 7, 0..8 | row 7, 8..16 | row 15, 0..8 | row 15, 8..16 |  element 7  | element 15  |
//
// To copy, the threads take the places of each side in reading order, and start again below until all 8 lines are
// full. To multiply, a thread reads down two columns: that of its band and part, which starts at `row_place`, and
// that of its part and group, at `weight_place`. With one band no weight is shared, and none is staged.
//
// The line that is read is always a constant, and the place is the same in every trip: an index that changed would
// be clamped at each load.

{% set stages_weights = bands > 1 %}
{% set row_loads = range(8 * row_places // threads) %}
{% set weight_loads = range(8 * tile.split * tile.width // threads if stages_weights else 0) %}
{# Rows that are read before the first is used. More would cost registers, and so threads. #}
{% set at_once = 2 // own_groups %}
// Elements of each row in a slab.
const SLAB = 8u * SPLIT;
const QUADS = SLAB / 4u;
const ROW_PLACES = BANDS * QUADS;
const WEIGHT_PLACES = SPLIT * WIDTH;
// The lines that the threads fill with one load each.
const ROW_LINES = THREADS / ROW_PLACES;
const WEIGHT_LINES = THREADS / WEIGHT_PLACES;

// Four elements of a row, from `first` in the slab at `base` on.
fn load_elements(start: u32, first: u32, base: u32) -> vec4<f32> {
    return vec4(
{% for element in range(4) %}
        left[start + element_offset({{ "first + " if tabled }}base + {{ element }}u)],
{% endfor %}
    );
}

{% macro load_slab(base) %}
{% for load in row_loads %}
        next_elements{{ load }} = load_elements(staged_start{{ load }}, first_element, {{ base }});
{% endfor %}
{% for load in weight_loads %}
        next_weights{{ load }} = weight(staged_weights, weight_row + {{ base }} + {{ load }}u * WEIGHT_LINES);
{% endfor %}
{%- endmacro %}
@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3<u32>, @builtin(local_invocation_index) local: u32) {
{% include "product/begin.wgsl" %}

    // What this thread copies. Not every compiler would move this out of the loop.
    let row_line = local / ROW_PLACES;
    let filled_row_place = local % ROW_PLACES;
    let first_element = 4u * (local % QUADS);
    let staged_row = tile_start(workgroup) + filled_row_place / QUADS * 8u + row_line;
{% for load in row_loads %}
    let staged_start{{ load }} = row_start(thread.matrix, staged_row + {{ load }}u * ROW_LINES){{ " + element_offset(first_element)" if not tabled }};
    var next_elements{{ load }} = vec4(0.0);
{% endfor %}
{% if stages_weights %}
    let weight_line = local / WEIGHT_PLACES;
    let filled_weight_place = ROW_PLACES + local % WEIGHT_PLACES;
    let weight_row = MATRIX_ROW + local % WEIGHT_PLACES / WIDTH * 8u + weight_line;
    let staged_weights = weights_of(workgroup, workgroup.x * WIDTH + local % WIDTH);
{% for load in weight_loads %}
    var next_weights{{ load }} = vec4(0.0);
{% endfor %}
    let weight_place = ROW_PLACES + thread.part * WIDTH + local % ACROSS;
{% endif %}
    let row_place = local / ACROSS % BANDS * QUADS + 2u * thread.part;

    let whole = depth / SLAB * SLAB;
    if whole > 0u {
{{ load_slab("0u") }}
    }
    for (var base = 0u; base < whole; base += SLAB) {
{% for turn in range(0 if stages_weights else 8) %}
{% for group in range(own_groups) %}
        let weights{{ turn }}_{{ group }} = matrix_weights(own_weights{{ group }}, base + 8u * thread.part + {{ turn }}u);
{% endfor %}
{% endfor %}
        workgroupBarrier();
{% for load in row_loads %}
        nearby[row_line + {{ load }}u * ROW_LINES][filled_row_place] = next_elements{{ load }};
{% endfor %}
{% for load in weight_loads %}
        nearby[weight_line + {{ load }}u * WEIGHT_LINES][filled_weight_place] = next_weights{{ load }};
{% endfor %}
        workgroupBarrier();
        let next = min(base + SLAB, whole - SLAB);
{{ load_slab("next") }}
{% for quad in range(2) %}
{% for turn in range(4 * quad, 4 * quad + 4) if stages_weights %}
{% for group in range(own_groups) %}
        let weights{{ turn }}_{{ group }} = nearby[{{ turn }}][weight_place + {{ group }}u * ACROSS].{{ components }};
{% endfor %}
{% endfor %}
{% for first_row in range(0, 8, at_once) %}
{% for row in range(first_row, first_row + at_once) %}
        let elements{{ row }}_{{ quad }} = nearby[{{ row }}][row_place + {{ quad }}u];
{% endfor %}
{% for row in range(first_row, first_row + at_once) %}
{% for element in range(4) %}
{% for group in range(own_groups) %}
        sum{{ row }}_{{ group }} += weights{{ 4 * quad + element }}_{{ group }} * elements{{ row }}_{{ quad }}[{{ element }}];
{% endfor %}
{% endfor %}
{% endfor %}
{% endfor %}
{% endfor %}
    }

    // What fills no slab is read where it lies, so that the loop above needs no test.
    if whole < depth {
{% for row in range(8) %}
        let start{{ row }} = row_start(thread.matrix, thread.first_row + {{ row }}u);
{% endfor %}
{% include "product/remainder.wgsl" %}
    }

{% include "product/end.wgsl" %}
}
