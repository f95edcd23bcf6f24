{# Needs `first_binding`, and `memory`, which names the buffer of the states. #}
// The operands of a compiled recurrence. All states of a sequence make one record, of which there are
// three: two that take turns, and the last, which also holds what never changes.

@group(0) @binding({{ first_binding }}) var<storage, read> constants: array<f32>;
@group(0) @binding({{ first_binding + 1 }}) var<storage, read_write> collected: array<f32>;
{% for buffer in range(scan.row_buffers) %}
@group(0) @binding({{ first_binding + 2 + buffer }}) var<storage, read> rows{{ buffer }}: array<f32>;
{% endfor %}

struct Sequence {
    // Where its record is among the others.
    record: u32,
    length: u32,
    // Its first row if the sequences are joined, or else its place in the batch.
    first: u32,
}

fn sequence_at(rank: u32) -> Sequence {
    let entry = p.ranks + 3u * rank;
    return Sequence(tables[entry], tables[entry + 1u], tables[entry + 2u]);
}

// Where a step's row starts in an operand. The sequences come first, and then what is collected.
fn row_of(operand: u32, sequence: Sequence, step: u32) -> u32 {
    let view = p.words[operand];
    return view.x + sequence.first * view.y + step * view.z;
}

fn held(sequence: Sequence, position: u32) -> f32 {
    return {{ memory }}[p.last + sequence.record + position];
}

// The record for the states that this dispatch leaves.
fn final_record(sequence: Sequence) -> u32 {
    return select(p.next, p.last, sequence.length <= p.end_step) + sequence.record;
}
