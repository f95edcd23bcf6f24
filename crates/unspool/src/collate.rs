//! Pads tensors into a batch, and takes one out again.

use unspool_ir::{Layout, Result, Shape, Stored, Tensor, with_stored};

/// Pads tensors of one type and rank with zeros at their ends, and stacks them on a new axis.
pub(crate) fn stack(tensors: &[&Tensor], axis: usize) -> Result<Tensor> {
    let largest = |axis| {
        let sizes = tensors.iter().map(|tensor| tensor.shape()[axis]);
        sizes.max().unwrap_or(0)
    };
    let mut shape: Shape = (0..tensors[0].shape().len()).map(largest).collect();
    shape.insert(axis, tensors.len());
    let mut all = Tensor::zeros(tensors[0].dtype(), &shape)?;
    let layout = Layout::dense(&shape);
    with_stored!(all.dtype(), T => {
        let target = T::view_mut(&mut all);
        for (index, tensor) in tensors.iter().enumerate() {
            let place = corner(layout.at(axis, index), tensor.shape());
            Layout::dense(tensor.shape()).copy(T::view(tensor), &place, target);
        }
    });
    Ok(all)
}

/// The start of a view, at most `shape` in size.
pub(crate) fn corner(mut view: Layout, shape: &[usize]) -> Layout {
    for (axis, &size) in shape.iter().enumerate() {
        view = view.narrowed(axis, 0, size.min(view.shape[axis]));
    }
    view
}

/// One example's part of a batched output, given the output of all their shapes if there is one.
pub(crate) fn example(all: &Tensor, index: usize, shapes: Option<&Tensor>) -> Tensor {
    let padded = Layout::dense(all.shape()).at(0, index);
    let Some(shapes) = shapes else {
        return padded.read(all);
    };
    let sizes = example(shapes, index, None).to_vec::<i64>();
    let shape: Shape = sizes.into_iter().map(|size| size as usize).collect();
    corner(padded, &shape).read(all)
}
