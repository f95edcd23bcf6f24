//! `AffineGrid` and `GridSample`. A grid lists each point's coordinates from the last axis to the
//! first, and they run from -1 to 1 across the image.

use unspool_ir::internal::VarInternals;
use unspool_ir::{DType, Result, Var, ensure};

use super::resize::Filter;
use super::{Outputs, one, wide};
use crate::call::Call;

/// Each axis multiplies the neighbours of a point.
const MAX_AXES: usize = 3;
/// Further off than any element, and safe to convert to an index.
const FAR: f64 = 4e9;

/// What lies beyond the image.
#[derive(Clone, Copy, PartialEq)]
enum Beyond {
    Zeros,
    Border,
    Reflection,
}

/// One neighbour of every point.
#[derive(Clone, Copy)]
struct Tap<'g> {
    index: Var<'g>,
    weight: Var<'g>,
    is_inside: Var<'g>,
}

struct Sampler {
    filter: Filter,
    beyond: Beyond,
    /// Whether -1 and 1 are the centres of the outer elements, and not their outer edges.
    aligns_corners: bool,
}

impl<'g> Tap<'g> {
    /// This neighbour on the outer axes, with one on the next axis, which has this size.
    fn with_inner(self, inner: Self, size: Var<'g>) -> Self {
        Self {
            index: self.index * size + inner.index,
            weight: self.weight * inner.weight,
            is_inside: self.is_inside & inner.is_inside,
        }
    }
}

impl Sampler {
    fn new(call: &Call) -> Result<Self> {
        let cubic = Filter::Cubic(-0.75);
        let filters = [
            ("linear", Filter::Linear),
            ("bilinear", Filter::Linear),
            ("nearest", Filter::Nearest),
            ("cubic", cubic),
            ("bicubic", cubic),
        ];
        let paddings = [
            ("zeros", Beyond::Zeros),
            ("border", Beyond::Border),
            ("reflection", Beyond::Reflection),
        ];
        Ok(Self {
            filter: call.choice("mode", &filters)?,
            beyond: call.choice("padding_mode", &paddings)?,
            aligns_corners: call.flag("align_corners", false),
        })
    }

    /// The neighbours on all axes together, whose indices are into the flattened image.
    fn all_taps<'g>(&self, image: Var<'g>, grid: Var<'g>) -> Vec<Tap<'g>> {
        let axes = image.rank() - 2;
        // `[batch, 1, points, coordinates]`, so that a point serves every channel.
        let points = grid.flatten(1, axes).unsqueeze(1);
        let along =
            |axis: usize| self.taps(points.gather(3, axes - 1 - axis), image.size(2 + axis));
        let mut taps = along(0);
        for axis in 1..axes {
            let size = image.size(2 + axis);
            let inner_taps = along(axis);
            for outer in std::mem::take(&mut taps) {
                taps.extend(
                    inner_taps
                        .iter()
                        .map(|&inner| outer.with_inner(inner, size)),
                );
            }
        }
        taps
    }

    /// The element that stands in for one that may be beyond the image.
    fn inside<'g>(&self, index: Var<'g>, size: Var<'g>) -> Var<'g> {
        match self.beyond {
            Beyond::Zeros | Beyond::Border => index.clip(0, size - 1),
            Beyond::Reflection if self.aligns_corners => {
                let period = (size * 2 - 2).maximum(1);
                let phase = index.modulo(period);
                phase.minimum(period - phase)
            }
            Beyond::Reflection => {
                let period = (size * 2).maximum(1);
                let phase = index.modulo(period);
                phase.minimum(period - 1 - phase)
            }
        }
    }

    /// The neighbours on one axis of this size.
    fn taps<'g>(&self, coordinates: Var<'g>, size: Var<'g>) -> Vec<Tap<'g>> {
        let extent = size.cast(coordinates.dtype());
        let position = if self.aligns_corners {
            (coordinates + 1) * 0.5 * (extent - 1)
        } else {
            ((coordinates + 1) * extent - 1) * 0.5
        };
        let position = position.clip(-FAR, FAR);
        let tap = |wanted: Var<'g>, weight| {
            let index = self.inside(wanted, size);
            Tap {
                index,
                weight,
                is_inside: index.equal(wanted),
            }
        };
        if self.filter == Filter::Nearest {
            return vec![tap(
                position.round().cast(DType::I64),
                position.scalar_like(1),
            )];
        }
        let floor = position.floor();
        let radius = self.filter.radius();
        let neighbour = |offset| {
            tap(
                floor.cast(DType::I64) + offset,
                self.filter.weight(position - floor - offset),
            )
        };
        (1 - radius..=radius).map(neighbour).collect()
    }
}

pub(super) fn grid_sample<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let given = call.ranked(0, 3)?;
    let axes = given.rank() - 2;
    ensure!(
        axes <= MAX_AXES,
        Unsupported,
        "grids over {axes} axes are not supported; 1, 2 and 3 are"
    );
    let grid = wide(call.of_rank(1, given.rank())?);
    let fits = grid.size(-1).equal(axes) & grid.size(0).equal(given.size(0));
    let grid = call.require(
        grid,
        fits,
        "expected a grid for each image, with a coordinate for each axis",
    );
    let sampler = Sampler::new(call)?;
    let taps = sampler.all_taps(given, grid);
    let is_nearest = sampler.filter == Filter::Nearest;
    let image = if is_nearest || given.dtype() == DType::F64 {
        given
    } else {
        given.cast(grid.dtype())
    };
    let image = image.flatten(2, -1);
    let term = |tap: &Tap<'g>| {
        let values = image.gather_along(2, tap.index);
        let values = if sampler.beyond == Beyond::Zeros {
            tap.is_inside.select(values, 0)
        } else {
            values
        };
        if is_nearest {
            values
        } else {
            values * tap.weight.cast(image.dtype())
        }
    };
    let sum = taps[1..]
        .iter()
        .fold(term(&taps[0]), |sum, tap| sum + term(tap));
    one(sum
        .unflatten(2, (1..=axes).map(|axis| grid.size(axis)))
        .cast(given.dtype()))
}

pub(super) fn affine_grid<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let given = call.of_rank(0, 3)?;
    let sizes = call.scalars(call.input(1)?)?;
    ensure!(
        matches!(sizes.len(), 4 | 5),
        Invalid,
        "expected 4 or 5 sizes, found {}",
        sizes.len()
    );
    let axes = sizes.len() - 2;
    let fits = given.size(1).equal(axes) & given.size(2).equal(axes + 1);
    let theta = call.require(
        wide(given),
        fits,
        "the matrices do not fit the number of axes",
    );
    // A column of the matrices as `[batch, 1..., coordinates]`.
    let column =
        |index: usize| (0..axes).fold(theta.gather(2, index), |column, _| column.unsqueeze(1));
    let mut grid = column(axes);
    for (axis, &size) in sizes[2..].iter().enumerate() {
        let span = if call.flag("align_corners", false) {
            (size - 1).maximum(1)
        } else {
            size
        };
        let centres =
            (call.g.range(size) * 2 - (size - 1)).cast(theta.dtype()) / span.cast(theta.dtype());
        grid = grid + column(axes - 1 - axis) * centres.widen_to(axes + 1 - axis);
    }
    one(grid.cast(given.dtype()))
}
