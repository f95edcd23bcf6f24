//! Pads tensors into a batch, and takes one out again.

use unspool_ir::{Layout, Result, Shape, Stored, Tensor, with_stored};

/// Pads tensors of one type and rank with zeros at their ends, and stacks them on a new axis.
pub(crate) fn stack(tensors: &[&Tensor], axis: usize) -> Result<Tensor> {
    let largest = |axis| {
        tensors
            .iter()
            .map(|tensor| tensor.shape()[axis])
            .max()
            .unwrap_or(0)
    };
    let mut shape: Shape = (0..tensors[0].shape().len()).map(largest).collect();
    shape.insert(axis, tensors.len());
    let (mut all, layout) = (
        Tensor::zeros(tensors[0].dtype(), &shape)?,
        Layout::dense(&shape),
    );
    with_stored!(all.dtype(), T => {
        let target = T::view_mut(&mut all);
        for (index, tensor) in tensors.iter().enumerate() {
            Layout::dense(tensor.shape()).copy(T::view(tensor), &corner(layout.at(axis, index), tensor.shape()), target);
        }
    });
    Ok(all)
}

/// The start of a view, at most `shape` in size.
pub(crate) fn corner(layout: Layout, shape: &[usize]) -> Layout {
    shape
        .iter()
        .enumerate()
        .fold(layout, |view, (axis, &size)| {
            view.narrowed(axis, 0, size.min(view.shape[axis]))
        })
}

/// One example's part of a batched output, given the output of all their shapes if there is one.
pub(crate) fn example(all: &Tensor, index: usize, shapes: Option<&Tensor>) -> Tensor {
    let layout = Layout::dense(all.shape()).at(0, index);
    let own = shapes.map(|shapes| {
        Layout::dense(shapes.shape())
            .at(0, index)
            .read(shapes)
            .to_vec::<i64>()
    });
    corner(
        layout,
        &own.iter()
            .flatten()
            .map(|&size| size as usize)
            .collect::<Shape>(),
    )
    .read(all)
}
