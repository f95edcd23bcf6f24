//! From a graph to a schedule: placement, then fusion in each block, then lifetimes and jumps.

mod fusion;
mod order;
mod placement;
mod planner;

use std::collections::HashMap;
use std::sync::Arc;

use unspool_ir::{Block, Graph, Node, Op, ValueId};

use crate::backend::Target;
use crate::kernel::KernelSpec;
use crate::schedule::{Call, GroupValues, Instruction, Loop, Schedule, Step};
use order::Unit;
use planner::Planner;

/// Lowers a graph of plain tensors for a device.
pub(crate) fn lower(graph: Arc<Graph>, target: Target) -> Schedule {
    let planner = Planner::new(&graph, target);
    let mut emitter = Emitter {
        planner: &planner,
        steps: Vec::new(),
        kernels: Vec::new(),
        loops: Vec::new(),
    };
    let remaining = emitter.block(&graph.body, graph.body.params.clone(), &[]);
    emitter.push(Instruction::Return, vec![], remaining);
    let Emitter {
        steps,
        kernels,
        loops,
        ..
    } = emitter;
    Schedule {
        graph,
        steps,
        kernels,
        loops,
    }
}

/// When each value that a block owns can be dropped.
struct Lifetimes {
    /// Those that nothing reads.
    unused: Vec<ValueId>,
    /// For each unit, those that it is the last to read, or defines in vain.
    dying: Vec<Vec<ValueId>>,
    /// The block's results.
    remaining: Vec<ValueId>,
}

impl Lifetimes {
    fn new(units: &[Unit], owned: Vec<ValueId>, results: &[ValueId]) -> Self {
        let mut last_use: HashMap<_, _> = owned.into_iter().map(|value| (value, None)).collect();
        for (position, unit) in units.iter().enumerate() {
            for value in unit.reads() {
                last_use
                    .entry(value)
                    .and_modify(|last| *last = Some(position));
            }
            last_use.extend(
                unit.defines()
                    .into_iter()
                    .map(|value| (value, Some(position))),
            );
        }
        let remaining = results
            .iter()
            .copied()
            .filter(|result| last_use.remove(result).is_some());
        let mut lifetimes = Self {
            remaining: remaining.collect(),
            unused: vec![],
            dying: vec![vec![]; units.len()],
        };
        let mut ends: Vec<_> = last_use.into_iter().collect();
        ends.sort();
        for (value, last) in ends {
            match last {
                Some(position) => lifetimes.dying[position].push(value),
                None => lifetimes.unused.push(value),
            }
        }
        lifetimes
    }
}

struct Emitter<'a> {
    planner: &'a Planner<'a>,
    steps: Vec<Step>,
    kernels: Vec<KernelSpec>,
    loops: Vec<Loop>,
}

impl Emitter<'_> {
    /// Adds a step, and gives its position.
    fn push(
        &mut self,
        instruction: Instruction,
        host_operands: Vec<ValueId>,
        releases: Vec<ValueId>,
    ) -> usize {
        self.steps.push(Step {
            instruction,
            host_operands,
            releases,
        });
        self.steps.len() - 1
    }

    fn release(&mut self, values: Vec<ValueId>) {
        if !values.is_empty() {
            self.push(Instruction::Release, vec![], values);
        }
    }

    /// Adds a block's steps, which release the values that it defines and those that it is given as
    /// `owned`. Gives those that are left, because they are its results.
    fn block(&mut self, block: &Block, owned: Vec<ValueId>, collected: &[ValueId]) -> Vec<ValueId> {
        let units = order::units(self.planner, block);
        let lifetimes = Lifetimes::new(&units, owned, &block.results);
        self.release(lifetimes.unused);
        for (unit, dying) in units.into_iter().zip(lifetimes.dying) {
            match unit {
                Unit::Host(node) => {
                    let reads_only_shapes = matches!(node.op, Op::Size(_) | Op::Rank);
                    let operands = if reads_only_shapes {
                        vec![]
                    } else {
                        node.inputs.clone()
                    };
                    self.push(Instruction::Host(node), operands, dying);
                }
                Unit::Arrange(node) => {
                    let sizes = placement::host_operands(&node);
                    self.push(Instruction::Arrange(node), sizes, dying);
                }
                Unit::Operator(node) => {
                    let spec = KernelSpec::Operator(self.planner.operator(&node));
                    self.launch(spec, GroupValues::default(), dying);
                }
                Unit::Group(group) => {
                    let (spec, values) = group.close(self.planner, collected);
                    self.launch(spec, values, dying);
                }
                Unit::If(node) => self.branch(&node, dying),
                Unit::Loop(node) => self.repeat(node, dying),
            }
        }
        lifetimes.remaining
    }

    fn launch(&mut self, spec: KernelSpec, group: GroupValues, dying: Vec<ValueId>) {
        let mut host_operands = group.scalars.clone();
        let mut on_host = Vec::new();
        if let Some(operator) = spec.operator() {
            let node = &operator.node;
            let required = placement::host_positions(node);
            let is_packed = |operand: usize| {
                operator.constants[operand].is_some() && (self.planner.target.packs)(&spec, operand)
            };
            let operands = 0..node.inputs.len();
            on_host
                .extend(operands.map(|operand| required.contains(&operand) || is_packed(operand)));
            host_operands.extend(&node.inputs[required]);
        }
        let call = Call {
            kernel: self.kernels.len(),
            on_host,
            group,
        };
        self.kernels.push(spec);
        self.push(Instruction::Launch(Box::new(call)), host_operands, dying);
    }

    fn branch(&mut self, node: &Node, dying: Vec<ValueId>) {
        // Each side owns what dies at the node, so that it can update such a value in place.
        let (unused_outputs, owned): (Vec<_>, Vec<_>) = dying
            .into_iter()
            .partition(|value| node.outputs.contains(value));
        let condition = node.inputs[0];
        // The jumps replace these placeholders once their targets are known.
        let branch = self.push(Instruction::Release, vec![condition], vec![]);
        let joins = [true, false].map(|taken| {
            let remaining = self.block(node.side(taken), owned.clone(), &[]);
            self.push(
                Instruction::Release,
                vec![],
                [remaining, unused_outputs.clone()].concat(),
            )
        });
        self.steps[branch].instruction = Instruction::Branch {
            condition,
            otherwise: joins[0] + 1,
        };
        for (join, taken) in joins.into_iter().zip([true, false]) {
            self.steps[join].instruction = Instruction::Join {
                results: node.side(taken).results.clone(),
                outputs: node.outputs.clone(),
                end: self.steps.len(),
            };
        }
    }

    fn repeat(&mut self, node: Arc<Node>, dying: Vec<ValueId>) {
        let Planner {
            graph,
            placement,
            target,
            ..
        } = self.planner;
        let (body, parts) = (&node.blocks[0], node.loop_parts());
        // A first state that is released at once leaves the loop free to update it in place.
        let (after, at_entry): (Vec<_>, Vec<_>) = dying
            .into_iter()
            .partition(|value| node.captures.contains(value) || node.outputs.contains(value));
        let number = self.loops.len();
        self.push(
            Instruction::EnterLoop(number),
            placement::host_operands(&node),
            at_entry,
        );
        let head = self.push(Instruction::NextTrip(number), vec![], vec![]);
        let is_counted = graph.integer(parts.go_on) == Some(1);
        let host_rows = parts
            .rows
            .iter()
            .copied()
            .filter(|&row| placement.is_on_host(row));
        self.loops.push(Loop {
            node: node.clone(),
            head,
            exit: head,
            is_counted,
            runs_ahead: !is_counted && !target.shares_memory && !placement.reads_back(body),
            scatters: body
                .all_nodes()
                .iter()
                .any(|node| matches!(node.op, Op::Scatter(..))),
            collects_on_host: parts
                .rows
                .iter()
                .map(|&row| placement.is_on_host(row))
                .collect(),
        });
        let remaining = self.block(body, body.params.clone(), parts.rows);
        self.push(Instruction::EndTrip(number), host_rows.collect(), remaining);
        self.loops[number].exit = self.steps.len();
        self.release(after);
    }
}
