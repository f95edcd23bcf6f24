//! What every step works on: the slots and the back end, and moving values between them.

use unspool_ir::limits::checked_len;
use unspool_ir::{DType, Graph, Result, ValueId};
use unspool_oracle::Bounds;

use super::slots::{Host, Slot, Slots};
use crate::backend::Backend;
use crate::value::View;

pub(super) struct Machine<'a, B: Backend> {
    pub graph: &'a Graph,
    pub bounds: Bounds,
    pub slots: &'a mut Slots<B::Memory>,
    pub backend: &'a mut B,
}

impl<B: Backend> Machine<'_, B> {
    /// One of the step's host operands, which were fetched before it.
    pub fn host(&self, value: ValueId) -> &Host {
        self.slots[value]
            .host
            .as_ref()
            .expect("a step's host operands are read before it")
    }

    /// The same, for an integer or boolean scalar.
    pub fn integer(&self, value: ValueId) -> i64 {
        self.slots[value]
            .integer()
            .expect("a step's host operands are read before it")
    }

    /// A value on the device, uploaded if it was not there.
    pub fn device(&mut self, value: ValueId) -> Result<&View<B::Memory>> {
        if self.slots[value].device.is_none() {
            let view = match self.graph.constant(value) {
                Some(constant) => self.backend.constant(&constant.tensor)?,
                None => self.backend.upload(&self.host(value).tensor())?,
            };
            self.slots[value].device = Some(view);
        }
        Ok(self.slots[value]
            .device
            .as_ref()
            .expect("it was uploaded above"))
    }

    pub fn set(&mut self, value: ValueId, slot: impl Into<Slot<B::Memory>>) {
        // A trip that was cut short by an error may have left something here.
        let stale = std::mem::replace(&mut self.slots[value], slot.into());
        self.discard(stale);
    }

    pub fn release(&mut self, value: ValueId) {
        self.set(value, Slot::default());
    }

    pub fn discard(&mut self, slot: Slot<B::Memory>) {
        // The host's copy goes first, since it may share the memory.
        drop(slot.host);
        if let Some(view) = slot.device {
            self.backend.release(view);
        }
    }

    /// A dense tensor of any content, within the call's bounds.
    pub fn allocate(&mut self, dtype: DType, shape: &[usize]) -> Result<View<B::Memory>> {
        checked_len(dtype, shape, self.bounds.max_tensor_bytes)?;
        self.backend.allocate(dtype, shape)
    }

    /// The same, with its axes lying in memory in this order, outermost first.
    pub fn allocate_in_order(
        &mut self,
        dtype: DType,
        shape: &[usize],
        order: &[usize],
    ) -> Result<View<B::Memory>> {
        View::in_order(shape, order, |stored| self.allocate(dtype, stored))
    }

    /// A dense copy that nothing else can see.
    pub fn duplicate(&mut self, view: &View<B::Memory>) -> Result<View<B::Memory>> {
        let mut copy = self.allocate(view.dtype, view.shape())?;
        self.backend.copy(view, &mut copy)?;
        Ok(copy)
    }
}
