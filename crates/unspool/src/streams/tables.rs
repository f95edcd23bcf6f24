//! The state of all streams: for each state tensor, one table on the device with a row for each slot.

use unspool_gpu_rnn::Value;
use unspool_ir::{Layout, Op, Result, Stored, Tensor, with_stored};
use unspool_oracle::evaluate;
use unspool_runtime::Backend;

use crate::engine::Call;

/// Row 0 holds the initial state, so that opening or resetting a stream moves nothing.
pub(super) const INITIAL_ROW: usize = 0;

pub(super) struct Tables(Vec<Value>);

fn indices(rows: &[usize]) -> Tensor {
    Vec::from_iter(rows.iter().map(|&row| row as i64)).into()
}

/// A tensor as a table of one row.
pub(super) fn as_row(tensor: &Tensor) -> Result<Value> {
    tensor
        .reshape([&[1], tensor.shape()].concat())
        .map(Value::Host)
}

impl Tables {
    pub fn new<'a>(initial: impl Iterator<Item = &'a Tensor>) -> Result<Self> {
        initial.map(as_row).collect::<Result<_>>().map(Self)
    }

    pub fn rows(&self) -> usize {
        self.0.first().map_or(usize::MAX, |table| table.shape()[0])
    }

    /// Tables with this many rows, the first of which are these tables'.
    pub fn grown(&self, call: &mut Call, rows: usize) -> Result<Self> {
        let grow = |table: &Value| {
            let shape = [&[rows], &table.shape()[1..]].concat();
            Ok(match call.gpu() {
                Some(gpu) => Value::Device(gpu.allocate(table.dtype(), &shape)?),
                None => Value::Host(Tensor::zeros(table.dtype(), shape)?),
            })
        };
        let mut grown = Self(self.0.iter().map(grow).collect::<Result<_>>()?);
        grown.write(call, &Vec::from_iter(0..self.rows()), &self.0)?;
        Ok(grown)
    }

    pub fn read(&self, call: &mut Call, rows: &[usize]) -> Result<Vec<Value>> {
        let rows = indices(rows);
        let read = |table: &Value| match (table, call.gpu()) {
            (Value::Device(table), Some(gpu)) => gpu.read_rows(table, &rows).map(Value::Device),
            (Value::Host(table), _) => Ok(Value::Host(
                evaluate(&Op::Gather(0), &[table, &rows])?.remove(0),
            )),
            (Value::Device(_), None) => unreachable!("only a GPU keeps tables off the host"),
        };
        self.0.iter().map(read).collect()
    }

    /// Overwrites distinct rows. From here on the call cannot be cancelled, which would leave only
    /// some of a state written.
    pub fn write(&mut self, call: &mut Call, rows: &[usize], values: &[Value]) -> Result<()> {
        if let Some(gpu) = call.gpu() {
            gpu.commit();
        }
        for (table, new) in self.0.iter_mut().zip(values) {
            match (table, new, call.gpu()) {
                (Value::Device(table), _, Some(gpu)) => {
                    gpu.write_rows(table, &indices(rows), new)?
                }
                (Value::Host(table), Value::Host(new), _) => {
                    let (from, to) = (Layout::dense(new.shape()), Layout::dense(table.shape()));
                    with_stored!(new.dtype(), T => {
                        let target = T::view_mut(table);
                        for (index, &row) in rows.iter().enumerate() {
                            from.at(0, index).copy(T::view(new), &to.at(0, row), target);
                        }
                    });
                }
                _ => unreachable!("a table that has a stream's row is on its engine's device"),
            }
        }
        Ok(())
    }
}
