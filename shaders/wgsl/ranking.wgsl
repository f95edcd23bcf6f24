// The order in which elements are picked or sorted. No two indices are level in it.

const NONE = 0xffffffffu;

// Whether `a` at index `i` comes before `b` at index `j`.
fn before(a: {{ class }}, i: u32, b: {{ class }}, j: u32) -> bool {
    let a_nan = is_nan_{{ T }}(a) == 1u;
    let b_nan = is_nan_{{ T }}(b) == 1u;
    let by_value = select(less_{{ T }}(a, b), less_{{ T }}(b, a), p.largest == 1u) == 1u;
    let ties = (a_nan & b_nan) | (equal_{{ T }}(a, b) == 1u);
    let wins = select(by_value, a_nan == (p.nan_first == 1u), a_nan != b_nan);
    return (i != NONE) & ((j == NONE) | select(wins, select(i < j, j < i, p.last == 1u), ties));
}
