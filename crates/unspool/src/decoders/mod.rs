//! Decoders. Each is written for one example on the public builder, so
//! [`Model::batch`](crate::Model::batch) batches it, and it exports like any other model.

mod labelling;
mod search;

pub use labelling::{Crf, Tagging, Transcript, Transducer, greedy_ctc, greedy_transducer, viterbi};
pub use search::{Hypotheses, Search, beam_search, greedy_search};
