//! Orders sizes by what the enclosing loops and earlier checks say about them.

use unspool_ir::Dim;

/// Expressions that are known not to be negative, beyond what their types say.
#[derive(Default)]
pub(super) struct Bounds(Vec<Dim>);

/// Each question tries every fact, so only this many of the latest count.
const MAX_FACTS: usize = 16;

impl Bounds {
    /// Notes that `low` is at most `high`. Gives what [`forget`](Self::forget) takes.
    pub fn assume(&mut self, low: &Dim, high: &Dim) -> usize {
        let known = self.0.len();
        let slack = high - low;
        // A number from the data may be so large that arithmetic on it wraps.
        if slack != Dim::Unknown && !low.reads_data() && !high.reads_data() {
            self.0.push(slack);
        }
        known
    }

    pub fn forget(&mut self, known: usize) {
        self.0.truncate(known);
    }

    pub fn at_most(&self, a: &Dim, b: &Dim) -> bool {
        let mut facts = self.0.iter().rev().take(MAX_FACTS);
        a.at_most(b) || !a.reads_data() && facts.any(|slack| (a + slack).at_most(b))
    }

    pub fn is_below(&self, a: &Dim, b: &Dim) -> bool {
        !a.reads_data() && self.at_most(&(a + &Dim::Fixed(1)), b)
    }

    pub fn is_index(&self, index: &Dim, size: &Dim) -> bool {
        self.at_most(&Dim::Fixed(0), index) && self.is_below(index, size)
    }
}
