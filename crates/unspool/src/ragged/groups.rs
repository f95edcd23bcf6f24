//! Cuts a list of examples into groups that fit a memory budget and waste little on padding.

/// What decides where a list is cut.
pub(super) struct Limits<'a> {
    pub budget: u64,
    /// The memory of an example of some length.
    pub bytes: &'a dyn Fn(usize) -> u64,
    /// `None` if nothing is padded.
    pub waste: Option<Waste>,
    /// Whether examples must run in their order, in which they are given their seeds.
    pub keeps_order: bool,
}

/// The padding that a group may have: less would not repay the cost of one more group.
#[derive(Clone, Copy)]
pub(super) struct Waste {
    /// This many rows,
    pub rows: usize,
    /// or this many for each hundred that are real.
    pub percent: usize,
}

/// The positions of each group's examples, in order. Those of like length are together, which also
/// keeps the steps of a recurrence full. An example that exceeds the budget is a group by itself.
pub(super) fn groups(lengths: &[usize], limits: &Limits) -> Vec<Vec<usize>> {
    let mut order: Vec<_> = (0..lengths.len()).collect();
    if !limits.keeps_order {
        order.sort_by_key(|&at| std::cmp::Reverse(lengths[at]));
    }
    let each = lengths.iter().map(|&length| (limits.bytes)(length));
    let total = each.fold(0, u64::saturating_add);
    // Equal shares, so that the last group is not a small one.
    let share = total.div_ceil(total.div_ceil(limits.budget).max(1));

    let mut groups = Vec::<Vec<usize>>::new();
    let (mut bytes, mut rows, mut longest) = (0_u64, 0, 0);
    for at in order {
        let length = lengths[at];
        let count = groups.last().map_or(0, Vec::len);
        longest = length.max(longest);
        let grown = match limits.waste {
            Some(_) => (limits.bytes)(longest).saturating_mul(count as u64 + 1),
            None => bytes.saturating_add((limits.bytes)(length)),
        };
        let is_full = grown > limits.budget || limits.waste.is_none() && bytes >= share;
        let is_wasteful = limits.waste.is_some_and(|waste| {
            let padding = ((count + 1) * longest).saturating_sub(rows + length);
            padding > waste.rows.max((rows + length) * waste.percent / 100)
        });
        match groups.last_mut() {
            Some(group) if !is_full && !is_wasteful => {
                group.push(at);
                bytes = grown;
                rows += length;
            }
            _ => {
                groups.push(vec![at]);
                bytes = (limits.bytes)(length);
                rows = length;
                longest = length;
            }
        }
    }
    groups.iter_mut().for_each(|group| group.sort());
    groups
}

/// Groups of which `threads` fit the budget at once, if they keep those about equally busy.
pub(super) fn groups_for_threads(
    lengths: &[usize],
    limits: &Limits,
    threads: usize,
) -> Option<Vec<Vec<usize>>> {
    /// With fewer rows for each thread, waking it would take longer than they do.
    const MIN_ROWS: usize = 64;
    let bytes = |at: usize| (limits.bytes)(lengths[at]);
    let total = (0..lengths.len()).map(bytes).fold(0, u64::saturating_add);
    let share = |bytes: u64, parts: usize| bytes / parts as u64;
    // Several groups for each thread even out their ends.
    let budget = share(limits.budget, threads).min(share(total, 2 * threads));
    let fits = (0..lengths.len()).all(|at| bytes(at) <= budget);
    let is_large = lengths.iter().sum::<usize>() >= threads * MIN_ROWS;
    (fits && is_large && budget > 0).then(|| groups(lengths, &Limits { budget, ..*limits }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cut(lengths: &[usize], budget: u64, waste: Option<Waste>) -> Vec<Vec<usize>> {
        groups(
            lengths,
            &Limits {
                budget,
                bytes: &|length| length as u64,
                waste,
                keeps_order: false,
            },
        )
    }

    #[test]
    fn groups_fit_the_budget_and_are_about_equal() {
        assert_eq!(cut(&[10; 6], 50, None), [[0, 1, 2], [3, 4, 5]]);
        assert_eq!(cut(&[1, 99, 1], 50, None), [vec![1], vec![0, 2]]);
        assert_eq!(cut(&[0, 0], 50, None).concat(), [0, 1]);
    }

    #[test]
    fn threads_get_whole_groups_only_if_no_example_outweighs_a_share() {
        let limits = Limits {
            budget: 9999,
            bytes: &|length| length as u64,
            waste: None,
            keeps_order: false,
        };
        let cut = |lengths: &[usize]| groups_for_threads(lengths, &limits, 2).map(|all| all.len());
        assert_eq!(
            [cut(&[50; 8]), cut(&[900, 50, 50, 50]), cut(&[5; 8])],
            [Some(4), None, None]
        );
    }

    #[test]
    fn a_long_example_is_set_apart_only_if_the_others_would_be_padded_to_it() {
        let lengths = [3, 500, 4, 3, 4];
        let waste = Waste {
            rows: 16,
            percent: 25,
        };
        assert_eq!(
            cut(&lengths, 9999, Some(waste)),
            [vec![1], vec![0, 2, 3, 4]]
        );
        assert_eq!(cut(&lengths, 9999, None), [[0, 1, 2, 3, 4]]);
    }
}
