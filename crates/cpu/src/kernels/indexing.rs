//! Gathering, scattering in place, and checking a condition.

use unspool_ir::{
    Layout, Reduction, Result, Shape, Storage, Stored, ensure, resolve_index, with_stored,
};
use unspool_runtime::Launch;

use super::copy::{ELEMENT_WORK, PIECE, Reader, tensor_of};
use crate::context::Context;
use crate::memory::{View, elements, filled_mut};

pub(super) fn check(condition: &View, message: &str) -> Result<()> {
    let flags = elements::<bool>(condition);
    let holds = condition
        .layout
        .positions_from(0)
        .all(|position| flags[position]);
    ensure!(holds, Invalid, "{message}");
    Ok(())
}

pub(super) fn scatter(
    context: &mut Context,
    axis: usize,
    reduction: Option<Reduction>,
    launch: &mut Launch<Storage>,
) -> Result<()> {
    let indices = tensor_of(context, launch.view(0))?;
    let updates = tensor_of(context, launch.view(1))?;
    let target = &mut launch.results[0];
    let shape = Shape::from_slice(target.shape());
    with_stored!(target.dtype, T => {
        unspool_oracle::scatter_into(filled_mut::<T>(target), &shape, axis, reduction, &indices, &updates)
    })
}

/// A gather, as rows to copy: for each of `blocks` and each index, the elements of `row`.
struct Picks<'a> {
    /// Where each block starts.
    blocks: Layout,
    indices: &'a [i64],
    size: usize,
    stride: isize,
    /// One row, from position 0 on; its own lowest position is `row_start` before its first.
    row: Reader,
    row_start: usize,
    row_len: usize,
}

impl Picks<'_> {
    /// Fills `target` with the rows from number `first` on.
    fn copy<T: Stored>(&self, source: &[T], first: usize, target: &mut [T]) -> Result<()> {
        let mut rows = target.chunks_exact_mut(self.row_len);
        let mut indices = &self.indices[first % self.indices.len()..];
        for block in self.blocks.positions_from(first / self.indices.len()) {
            for (&index, row) in indices.iter().zip(&mut rows) {
                let start = block
                    .wrapping_add_signed(resolve_index(index, self.size)? as isize * self.stride);
                match row {
                    [only] => *only = source[start],
                    _ => self.row.read(&source[start - self.row_start..], 0, row),
                }
            }
            if rows.len() == 0 {
                break;
            }
            indices = self.indices;
        }
        Ok(())
    }
}

/// Neither operand is empty.
pub(super) fn gather(
    context: &mut Context,
    axis: usize,
    launch: &mut Launch<Storage>,
) -> Result<()> {
    let (x, shape) = (launch.view(0), launch.shape());
    let indices = tensor_of(context, launch.view(1))?;
    // A result with the operand's axes lies as that does, which keeps the rows long.
    let (own_order, order): (Shape, Shape) = if indices.shape().len() == 1 {
        let order = x.layout.memory_order();
        (order.clone(), order)
    } else {
        ((0..x.shape().len()).collect(), (0..shape.len()).collect())
    };
    let place = own_order
        .iter()
        .position(|&own| own == axis)
        .expect("an order has every axis");
    let row = x.layout.permuted(own_order[place + 1..].iter().copied());
    let row_start = row.offset - row.extent().0;
    let picks = Picks {
        blocks: x.layout.permuted(own_order[..place].iter().copied()),
        indices: i64::view(&indices),
        size: x.shape()[axis],
        stride: x.layout.strides[axis],
        row_len: row.count(),
        row: Reader::new(Layout {
            offset: row_start,
            ..row
        }),
        row_start,
    };

    let mut result = context.pool.allocate_in_order(x.dtype, shape, &order)?;
    let count = result.layout.count();
    let share = PIECE.div_ceil(picks.row_len);
    let threads = context.threads.worth(count * ELEMENT_WORK);
    with_stored!(x.dtype, T => {
        let pieces = filled_mut::<T>(&mut result).chunks_mut(share * picks.row_len);
        context.share(threads, pieces.len(), pieces.enumerate(), |(number, target), _| {
            picks.copy(elements(x), number * share, target)
        })?;
    });
    launch.results.push(result);
    Ok(())
}
