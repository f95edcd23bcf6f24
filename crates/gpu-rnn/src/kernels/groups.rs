//! Cuts a batch of sequences that exceeds a binding, for built-in layers and compiled recurrences alike:
//! into groups of sequences, and those into stretches of time.

use std::ops::Range;

use crate::device::pool::View;

/// Neighbouring sequences of a batch.
pub struct Group<'a> {
    /// The number of the first.
    pub first: usize,
    pub lengths: &'a [i64],
    /// Their rows, if the batch's sequences follow each other along time.
    rows: Option<Range<usize>>,
}

impl Group<'_> {
    pub fn len(&self) -> usize {
        self.lengths.len()
    }

    /// One sequence is its own padded batch, whose time can be cut.
    pub fn is_joined(&self) -> bool {
        self.rows.is_some() && self.len() > 1
    }

    /// Their part of a tensor that has one entry for each sequence on `axis`.
    pub fn states_of(&self, all: &View, axis: usize) -> View {
        all.narrowed(axis, self.first, self.len())
    }

    /// Their part of `[time, batch, ...]`.
    pub fn steps_of(&self, all: &View) -> View {
        match &self.rows {
            Some(rows) => all.narrowed(0, rows.start, rows.len()),
            None => self.states_of(all, 1),
        }
    }
}

/// Groups of at most `max_sequences`. One that is `joined` also has at most `max_rows`, unless it is
/// a single sequence.
pub fn groups(
    lengths: &[i64],
    joined: bool,
    max_sequences: usize,
    max_rows: usize,
) -> impl Iterator<Item = Group<'_>> {
    let (mut first, mut first_row) = (0, 0);
    std::iter::from_fn(move || {
        let mut own = &lengths[first..lengths.len().min(first + max_sequences)];
        if own.is_empty() {
            return None;
        }
        if joined {
            own = &own[..fitting(own, max_rows).max(1)];
        }
        let rows = first_row..first_row + own.iter().sum::<i64>() as usize;
        first_row = rows.end;
        let group = Group {
            first,
            lengths: own,
            rows: joined.then_some(rows),
        };
        first += own.len();
        Some(group)
    })
}

/// How many of the first sequences have at most `max_rows` together.
fn fitting(lengths: &[i64], max_rows: usize) -> usize {
    let mut rows = 0;
    let fits = |&&length: &&i64| {
        rows += length as usize;
        rows <= max_rows
    };
    lengths.iter().take_while(fits).count()
}

/// How many of these steps each sequence takes.
pub fn lengths_within(lengths: &[i64], steps: &Range<usize>) -> Vec<i64> {
    let within = |length: &i64| (length - steps.start as i64).clamp(0, steps.len() as i64);
    lengths.iter().map(within).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_joined_groups_are_bounded_by_their_rows() {
        let cut = |joined| {
            let all = groups(&[2, 0, 3, 9, 1, 1, 1, 1], joined, 3, 5);
            Vec::from_iter(all.map(|group| (group.first, group.is_joined(), group.rows)))
        };
        assert_eq!(cut(false), [0, 3, 6].map(|first| (first, false, None)));
        let expected = [
            (0, true, 0..5),
            (3, false, 5..14),
            (4, true, 14..17),
            (7, false, 17..18),
        ];
        assert_eq!(
            cut(true),
            expected.map(|(first, is_joined, rows)| (first, is_joined, Some(rows)))
        );
    }
}
