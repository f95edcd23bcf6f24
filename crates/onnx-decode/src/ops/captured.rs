//! What ONNX lacks and a capture of PyTorch code needs. The Python package hands its captures over
//! as ONNX with these operators in it. No export holds one.

use unspool_ir::{Cell, Op};

use super::{Operator, one, recurrent};
use crate::tensors::dtype;

/// `LSTM`, with the projection `[directions, size, hidden]` as a ninth input.
pub(super) const PROJECTED_LSTM: &str = "unspool.LSTM";

pub(super) const OPERATORS: &[Operator] = &[
    ("unspool.Check", 1, |c| {
        one(c
            .draft
            .check(c.input(0)?, c.input(1)?, &c.text("message", "")))
    }),
    ("unspool.Undefined", 1, |c| {
        let (dtype, rank) = (
            dtype(c.required_int("to")?)?,
            c.axis("rank", 0, unspool_ir::limits::MAX_RANK + 1)?,
        );
        one(c.draft.apply(Op::Undefined { dtype, rank }, &[]))
    }),
    (PROJECTED_LSTM, 1, |c| {
        recurrent::layer(
            c,
            Cell::Lstm {
                input_forget: false,
            },
        )
    }),
];
