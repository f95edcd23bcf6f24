//! Walks several strided views together, a stretch of their innermost axis at a time.

use smallvec::smallvec;

use crate::{Layout, Result, Shape};

/// Merges the axes that every one of these equally shaped views crosses in one stride, and drops those of size 1.
pub fn coalesce(views: &mut [Layout]) {
    let mut kept = 0;
    for axis in 0..views[0].shape.len() {
        let size = views[0].shape[axis];
        if size == 1 {
            continue;
        }
        let merges = kept > 0
            && views
                .iter()
                .all(|view| view.strides[kept - 1] == view.strides[axis] * size as isize);
        kept += usize::from(!merges);
        for view in views.iter_mut() {
            view.shape[kept - 1] = if merges {
                view.shape[kept - 1] * size
            } else {
                size
            };
            view.strides[kept - 1] = view.strides[axis];
        }
    }
    for view in views {
        view.shape.truncate(kept);
        view.strides.truncate(kept);
    }
}

/// A stretch along the innermost axis of `N` views.
pub struct Run<const N: usize> {
    pub starts: [usize; N],
    pub strides: [isize; N],
    pub len: usize,
}

impl<const N: usize> Run<N> {
    /// Where its elements are in one of the views.
    pub fn positions(&self, view: usize) -> impl Iterator<Item = usize> + use<N> {
        let (start, stride) = (self.starts[view], self.strides[view]);
        (0..self.len).map(move |index| start.wrapping_add_signed(index as isize * stride))
    }
}

/// Walks equally shaped views in row-major order.
pub fn for_each_run<const N: usize>(views: [&Layout; N], mut visit: impl FnMut(&Run<N>)) {
    let Ok(()) = try_for_each_run(views, |run| {
        visit(run);
        Ok::<_, std::convert::Infallible>(())
    });
}

/// The same, until `visit` fails.
pub fn try_for_each_run<const N: usize, E>(
    views: [&Layout; N],
    mut visit: impl FnMut(&Run<N>) -> Result<(), E>,
) -> Result<(), E> {
    if views[0].count() == 0 {
        return Ok(());
    }
    let mut views = views.map(Layout::clone);
    coalesce(&mut views);
    let len = views[0].shape.pop().unwrap_or(1);
    let strides = views.each_mut().map(|view| view.strides.pop().unwrap_or(1));
    let mut run = Run {
        starts: views.each_ref().map(|view| view.offset),
        strides,
        len,
    };
    let outer = &views[0].shape;
    let mut index: Shape = smallvec![0; outer.len()];
    'runs: loop {
        visit(&run)?;
        for axis in (0..outer.len()).rev() {
            let wraps = index[axis] + 1 == outer[axis];
            let steps = if wraps { -(index[axis] as isize) } else { 1 };
            index[axis] = index[axis].wrapping_add_signed(steps);
            for (start, view) in run.starts.iter_mut().zip(&views) {
                *start = start.wrapping_add_signed(steps * view.strides[axis]);
            }
            if !wraps {
                continue 'runs;
            }
        }
        return Ok(());
    }
}
