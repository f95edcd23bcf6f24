//! Keys for random numbers.
//!
//! A draw is a pure function of a key and a counter, so no pass needs to know that it is random.
//! What keeps two draws apart is that their keys differ.

use super::Draft;
use crate::{Op, Var};

// A key is a polynomial in these, whose coefficients are the seed, the place and the trips. They are
// odd, so they lose nothing, and unrelated, so that one small number cannot make up for another.
const AFTER_SEED: i64 = 0x5851_f42d_4c95_7f2d;
const AFTER_PLACE: i64 = 0x2545_f491_4f6c_dd1d;
const AFTER_TRIP: i64 = 0x369d_ea0f_31a5_3f85;

impl Draft {
    /// A key that no other example, other place in the graph, or other trip of the open loops has.
    #[track_caller]
    pub fn fresh_key(&self) -> Var<'_> {
        let _here = self.here();
        let mut inner = self.inner.borrow_mut();
        inner.keys += 1;
        let place = inner.keys;
        // The outermost block's parameters are the inputs, and a branch has none.
        let bodies = inner.blocks[1..].iter();
        let trips: Vec<_> = bodies
            .filter_map(|(_, block)| Some(self.var(*block.params.first()?)))
            .collect();
        drop(inner);
        let seed = self.apply(Op::Seed, &[self.int(1)]);
        let key = (seed * AFTER_SEED + place) * AFTER_PLACE;
        trips
            .into_iter()
            .fold(key, |key, trip| (key + trip) * AFTER_TRIP)
    }
}
