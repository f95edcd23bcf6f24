//! A schedule as stable text, for snapshots and for `unspool inspect`.

use std::fmt;

use unspool_ir::{Listing, Node, ValueId};

use crate::schedule::{Call, Instruction, Schedule};

struct Printer<'a> {
    schedule: &'a Schedule,
    names: Listing<'a>,
}

impl Printer<'_> {
    fn application(&self, node: &Node) -> String {
        format!(
            "{}({})",
            Listing::operator(&node.op),
            self.names.list(&node.inputs)
        )
    }

    fn node(&mut self, place: &str, node: &Node) -> String {
        let outputs = self.names.define(&node.outputs);
        format!("{place} {outputs} = {}", self.application(node))
    }

    fn call(&mut self, call: &Call) -> String {
        let spec = &self.schedule.kernels[call.kernel];
        let operator = spec.operator().map(|operator| operator.node.as_ref());
        let Some(fused) = spec.fused() else {
            return operator.map_or_else(String::new, |node| self.node("kernel", node));
        };
        let stores: Vec<_> = call.group.stores.iter().map(|store| store.value).collect();
        let mut text = format!("kernel {} =", self.names.define(&stores));
        if let Some(node) = operator {
            text += &format!(" {} then", self.application(node));
        }
        let loads = call.group.loads.iter().map(|load| load.value);
        let operands: Vec<ValueId> = loads.chain(call.group.scalars.iter().copied()).collect();
        text + &format!(
            " map({}) {{ {} }}",
            self.names.list(&operands),
            fused.expression
        )
    }

    fn instruction(&mut self, instruction: &Instruction) -> String {
        let loops = &self.schedule.loops;
        match instruction {
            Instruction::Host(node) => self.node("host", node),
            Instruction::Arrange(node) => self.node("arrange", node),
            Instruction::Launch(call) => self.call(call),
            Instruction::Branch {
                condition,
                otherwise,
            } => {
                format!(
                    "unless {} go to {otherwise}",
                    self.names.list(&[*condition])
                )
            }
            Instruction::Join {
                results,
                outputs,
                end,
            } => {
                let outputs = self.names.define(outputs);
                format!("join {outputs} = {}; go to {end}", self.names.list(results))
            }
            Instruction::EnterLoop(number) => {
                let repeated = &loops[*number];
                let pace = if repeated.runs_ahead {
                    ", running ahead"
                } else {
                    ""
                };
                format!("{}{pace}", self.node("enter", &repeated.node))
            }
            Instruction::NextTrip(number) => {
                let params = self.names.define(&loops[*number].node.blocks[0].params);
                format!("trip {params}, or go to {}", loops[*number].exit)
            }
            Instruction::EndTrip(number) => {
                let results = self.names.list(&loops[*number].node.blocks[0].results);
                format!("yield {results}; go to {}", loops[*number].head)
            }
            Instruction::Release => "release".into(),
            Instruction::Return => {
                format!(
                    "return {}",
                    self.names.list(&self.schedule.graph.body.results)
                )
            }
        }
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut printer = Printer {
            schedule: self,
            names: Listing::new(&self.graph),
        };
        for (position, step) in self.steps.iter().enumerate() {
            write!(f, "{position}: {}", printer.instruction(&step.instruction))?;
            if !step.releases.is_empty() {
                write!(f, " | frees {}", printer.names.list(&step.releases))?;
            }
            writeln!(f)?;
        }
        Ok(())
    }
}
