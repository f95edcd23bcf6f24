//! The rows of one value that a loop collects.

use unspool_ir::limits::checked_len;
use unspool_ir::{Layout, Result, Shape, Tensor, ValueId, ensure};

use super::machine::Machine;
use super::slots::{Host, Slot};
use crate::backend::Backend;
use crate::value::View;

pub(super) enum Rows<M> {
    Host(Vec<Tensor>),
    Device(Stack<M>),
}

/// Rows on the device, with spare room that doubles when it runs out.
pub(super) struct Stack<M> {
    /// `None` until the first row has shown its shape, and while a kernel has borrowed it.
    memory: Option<View<M>>,
    /// Of all the room.
    layout: Layout,
    /// The rows that there is room for at first.
    capacity: usize,
}

fn same_shape(first: &[usize], row: &[usize]) -> Result<()> {
    ensure!(
        first == row,
        Invalid,
        "a collected value changed its shape from {first:?} to {row:?}"
    );
    Ok(())
}

fn stacked(count: usize, row: &[usize]) -> Shape {
    [count].into_iter().chain(row.iter().copied()).collect()
}

impl<M> Stack<M> {
    /// Lends out the place of a row, if its shape is known. [`take_back`](Self::take_back) must
    /// follow. A kernel can only write memory that nothing else holds.
    pub fn lend<B>(&mut self, machine: &mut Machine<B>, index: usize) -> Result<Option<View<M>>>
    where
        B: Backend<Memory = M>,
    {
        let Some(all) = &self.memory else {
            return Ok(None);
        };
        if index == self.layout.shape[0] {
            let filled = all.viewed(self.layout.clone());
            let mut larger =
                machine.allocate(all.dtype, &stacked(2 * index, &filled.shape()[1..]))?;
            let whole = larger.layout.clone();
            larger.layout = whole.narrowed(0, 0, index);
            machine.backend.copy(&filled, &mut larger)?;
            self.memory = Some(larger);
            self.layout = whole;
            machine.backend.release(filled);
        }
        Ok(self
            .memory
            .take()
            .map(|all| all.with_layout(self.layout.at(0, index))))
    }

    pub fn take_back(&mut self, row: View<M>) {
        self.memory = Some(row);
    }

    fn push<B>(&mut self, machine: &mut Machine<B>, index: usize, row: &View<M>) -> Result<()>
    where
        B: Backend<Memory = M>,
    {
        match &self.memory {
            // Its kernel has written it in its place.
            Some(all) if all.shares_memory_with(row) => return Ok(()),
            Some(_) => same_shape(&self.layout.shape[1..], row.shape())?,
            None => {
                let all = machine.allocate(row.dtype, &stacked(self.capacity, row.shape()))?;
                self.layout = all.layout.clone();
                self.memory = Some(all);
            }
        }
        let mut place = self.lend(machine, index)?.expect("it was allocated above");
        let copied = machine.backend.copy(row, &mut place);
        self.take_back(place);
        copied
    }
}

impl<M> Rows<M> {
    pub fn new(on_host: bool, capacity: usize) -> Self {
        match on_host {
            true => Self::Host(Vec::new()),
            false => Self::Device(Stack {
                memory: None,
                layout: Layout::default(),
                capacity,
            }),
        }
    }

    /// Adds the row of the trip `index`.
    pub fn push<B>(&mut self, machine: &mut Machine<B>, index: usize, row: ValueId) -> Result<()>
    where
        B: Backend<Memory = M>,
    {
        match self {
            Self::Host(rows) => {
                let row = machine.host(row).tensor();
                if let Some(first) = rows.first() {
                    same_shape(&first.shape()[1..], row.shape())?;
                }
                let max_bytes = machine.bounds.max_tensor_bytes;
                checked_len(row.dtype(), &stacked(index + 1, row.shape()), max_bytes)?;
                rows.push(row.reshape(stacked(1, row.shape()))?);
                Ok(())
            }
            Self::Device(stack) => {
                let row = machine.device(row)?.clone();
                stack.push(machine, index, &row)
            }
        }
    }

    /// The rows of the first `count` trips, of which there was at least one.
    pub fn finish(self, count: usize) -> Slot<M> {
        match self {
            Self::Host(rows) => {
                let rows: Vec<_> = rows[..count].iter().collect();
                Host::from(unspool_oracle::concat(0, &rows)).into()
            }
            Self::Device(Stack { memory, layout, .. }) => {
                let all = memory.expect("a trip has pushed its row");
                all.with_layout(layout.narrowed(0, 0, count)).into()
            }
        }
    }
}
