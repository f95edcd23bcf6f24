//! A scan's step as instructions on registers.
//!
//! A register holds one value for each sequence of a block, one after another. Booleans are 0 and 1.

use std::sync::Arc;

use unspool_ir::{Layout, Tensor};

use super::instruction::{Instruction, Kind};
use crate::panels::Panels;

/// What an element of an instruction costs, in multiplications.
const ELEMENT_WORK: usize = 6;

/// A state between steps.
pub(super) struct State {
    pub register: usize,
    /// The register with which it trades places after a step.
    pub next: usize,
    pub layout: Layout,
}

#[derive(Default)]
pub(in crate::kernels) struct Plan {
    /// The floats of each register, for one sequence.
    pub(super) registers: Vec<usize>,
    pub(super) constants: Vec<Tensor>,
    /// For each product, its matrices.
    pub(super) weights: Vec<Arc<[Panels]>>,
    pub(super) states: Vec<State>,
    /// The register of each sequence's row, which is in row-major order.
    pub(super) rows: Vec<usize>,
    /// The same for each collected value.
    pub(super) collected: Vec<usize>,
    pub(super) instructions: Vec<Instruction>,
}

impl Plan {
    /// The multiplications, or what costs as much, in one step of one sequence.
    pub(super) fn row_work(&self) -> usize {
        let work = |Instruction { kind, walk }: &Instruction| {
            let elements = self.registers[walk.result];
            match kind {
                Kind::Product { weights, .. } => elements * self.weights[*weights][0].depth,
                Kind::Reduce { count, .. } => elements * count * 2,
                Kind::Copy | Kind::Map(_) | Kind::Lanes { .. } => elements * ELEMENT_WORK,
            }
        };
        self.instructions.iter().map(work).sum::<usize>().max(1)
    }

    /// Gives each value a register that an earlier one has done with, so that a step stays in the
    /// cache. Registers that are left over hold nothing.
    pub(super) fn share_registers(&mut self) {
        let mut last_use = vec![0; self.registers.len()];
        for (at, instruction) in self.instructions.iter_mut().enumerate() {
            instruction
                .walk
                .registers()
                .for_each(|register| last_use[*register] = at);
        }
        let mut homes: Vec<Option<usize>> = vec![None; self.registers.len()];
        let states = self
            .states
            .iter()
            .flat_map(|state| [state.register, state.next]);
        for register in states.chain(self.rows.iter().chain(&self.collected).copied()) {
            last_use[register] = usize::MAX;
            homes[register] = Some(register);
        }
        let mut free: Vec<usize> = Vec::new();
        for (at, instruction) in self.instructions.iter_mut().enumerate() {
            let mut done = Vec::new();
            for register in instruction.walk.registers() {
                let own = *register;
                *register = *homes[own].get_or_insert_with(|| {
                    let fits = |&other: &usize| self.registers[other] == self.registers[own];
                    free.iter()
                        .rposition(fits)
                        .map_or(own, |at| free.remove(at))
                });
                if last_use[own] == at && !done.contains(register) {
                    done.push(*register);
                }
            }
            free.extend(done);
        }
        for (register, home) in homes.into_iter().enumerate() {
            if home != Some(register) {
                self.registers[register] = 0;
            }
        }
    }
}
