//! What a scan's step is made of on the CPU.

use smallvec::SmallVec;
use unspool_ir::{Lanes, Layout, Reduction, coalesce};
use unspool_runtime::Function;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Place {
    Register(usize),
    /// The same for all sequences.
    Constant(usize),
}

/// A value of one sequence.
#[derive(Clone)]
pub(super) struct Access {
    pub place: Place,
    pub layout: Layout,
}

impl Access {
    pub fn viewed(&self, layout: Layout) -> Self {
        Self {
            place: self.place,
            layout,
        }
    }

    /// Panics for a constant.
    pub fn register(&self) -> usize {
        match self.place {
            Place::Register(register) => register,
            Place::Constant(_) => unreachable!("only registers are written"),
        }
    }
}

/// The elements that an instruction visits, as runs along the result's innermost axis.
pub(super) struct Walk {
    pub result: usize,
    /// Each with its stride along a run.
    pub operands: SmallVec<[(Place, isize); 3]>,
    /// The result's stride along a run. It is 1 unless this is a copy into a part of a register.
    pub result_stride: usize,
    pub run: usize,
    /// Where each run starts in the result, and then in each operand.
    pub starts: Vec<[usize; 4]>,
}

impl Walk {
    /// All have one shape.
    pub fn new(result: &Access, operands: &[Access]) -> Self {
        let order = result.layout.memory_order();
        let all = [result].into_iter().chain(operands);
        let mut layouts: Vec<_> = all
            .map(|x| x.layout.permuted(order.iter().copied()))
            .collect();
        coalesce(&mut layouts);
        let run = layouts[0].shape.last().copied().unwrap_or(1);
        let mut starts = vec![[0; 4]; layouts[0].count() / run];
        let mut strides = Vec::new();
        for (at, layout) in layouts.iter_mut().enumerate() {
            layout.shape.pop();
            strides.push(layout.strides.pop().unwrap_or(1));
            for (start, position) in starts.iter_mut().zip(layout.positions_from(0)) {
                start[at] = position;
            }
        }
        let places = operands.iter().map(|x| x.place);
        Self {
            result: result.register(),
            operands: places.zip(strides[1..].iter().copied()).collect(),
            result_stride: strides[0] as usize,
            run,
            starts,
        }
    }

    /// For an instruction that finds its own way through two registers.
    pub fn between(result: &Access, operand: &Access) -> Self {
        Self {
            result: result.register(),
            operands: [(operand.place, 1)].into_iter().collect(),
            result_stride: 1,
            run: 0,
            starts: vec![],
        }
    }

    /// Those that it writes and reads.
    pub fn registers(&mut self) -> impl Iterator<Item = &mut usize> {
        let read = self
            .operands
            .iter_mut()
            .filter_map(|(place, _)| match place {
                Place::Register(register) => Some(register),
                Place::Constant(_) => None,
            });
        [&mut self.result].into_iter().chain(read)
    }
}

pub(super) enum Kind {
    Copy,
    /// Each operand's stride is 0 or 1. A cast tests for a number other than 0.
    Map(Function),
    /// Combines `count` products of one or two operands, each of which moves by its own step.
    Reduce {
        reduction: Reduction,
        count: usize,
        steps: SmallVec<[isize; 2]>,
    },
    /// On lanes of `size` that follow each other in both registers.
    Lanes {
        function: Lanes,
        size: usize,
    },
    /// For each row of the result, where its row of the operand starts, and which matrix of the
    /// weights that meets.
    Product {
        weights: usize,
        starts: Vec<usize>,
        matrices: Vec<usize>,
    },
}

pub(super) struct Instruction {
    pub kind: Kind,
    pub walk: Walk,
}
