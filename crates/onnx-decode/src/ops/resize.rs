//! `Resize` and `Upsample`, one axis at a time: each result is a weighted sum of gathered neighbours.

use unspool_ir::internal::{DTypeInternals, VarInternals};
use unspool_ir::{DType, Result, Var, bail, ensure};

use super::{Outputs, one, working_float};
use crate::call::{Call, resolve_axes};

/// A scale that is a whole number of these parts gives a size that the types can follow.
const SCALE_PARTS: f64 = 1024.0;

/// How much a neighbour counts, by its distance.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Filter {
    Nearest,
    Linear,
    /// Keys' cubic, with this slope at a distance of 1.
    Cubic(f32),
}

impl Filter {
    /// The distance at which it ends.
    pub fn radius(self) -> i64 {
        if matches!(self, Self::Cubic(_)) { 2 } else { 1 }
    }

    pub fn weight(self, distance: Var<'_>) -> Var<'_> {
        let x = distance.abs();
        let Self::Cubic(slope) = self else {
            return (1 - x).relu();
        };
        let near = (x * (slope + 2.0) - (slope + 3.0)) * x * x + 1;
        let far = (x - 1) * (x - 2) * (x - 2) * slope;
        x.le(1).select(near, x.ge(2).select(0, far))
    }
}

/// Where in the input each position of the result lies.
#[derive(Clone, Copy, PartialEq)]
enum Mapping {
    HalfPixel,
    HalfPixelSymmetric,
    PytorchHalfPixel,
    AlignCorners,
    Asymmetric,
    TfHalfPixel,
    TfCrop,
}

#[derive(Clone, Copy)]
enum Rounding {
    PreferFloor,
    PreferCeil,
    Floor,
    Ceil,
}

/// What becomes of one axis.
struct Stretch<'g> {
    axis: usize,
    /// The new size.
    size: Var<'g>,
    /// The scale is `gained / per`. Dividing only once keeps the positions that are whole numbers whole.
    gained: Var<'g>,
    per: Var<'g>,
}

struct Resizer<'a, 'g> {
    call: &'a Call<'a, 'g>,
    filter: Filter,
    mapping: Mapping,
    /// In which positions are computed.
    real: DType,
}

impl<'a, 'g> Resizer<'a, 'g> {
    fn new(call: &'a Call<'a, 'g>) -> Result<Self> {
        let cubic = Filter::Cubic(call.float("cubic_coeff_a", -0.75));
        let filters = [
            ("nearest", Filter::Nearest),
            ("linear", Filter::Linear),
            ("cubic", cubic),
        ];
        let mappings = [
            ("half_pixel", Mapping::HalfPixel),
            ("half_pixel_symmetric", Mapping::HalfPixelSymmetric),
            ("pytorch_half_pixel", Mapping::PytorchHalfPixel),
            ("align_corners", Mapping::AlignCorners),
            ("asymmetric", Mapping::Asymmetric),
            ("tf_half_pixel_for_nn", Mapping::TfHalfPixel),
            ("tf_crop_and_resize", Mapping::TfCrop),
        ];
        let mapping = call.choice("coordinate_transformation_mode", &mappings)?;
        Ok(Self {
            call,
            filter: call.choice("mode", &filters)?,
            mapping: if call.opset < 11 {
                Mapping::Asymmetric
            } else {
                mapping
            },
            real: working_float(call.input(0)?.dtype()),
        })
    }

    /// An input, unless it is missing or empty.
    fn given(&self, input: usize) -> Option<Var<'g>> {
        self.call
            .optional(input)
            .filter(|&it| !self.call.has_elements(it, 0))
    }

    /// The `count` elements of a vector.
    fn elements(&self, vector: Var<'g>, count: usize, name: &str) -> Vec<Var<'g>> {
        let call = self.call;
        let vector = if call.has_elements(vector, count as i64) {
            vector
        } else {
            call.require(
                vector,
                vector.size(0).equal(count),
                &format!("expected {count} {name}"),
            )
        };
        (0..count)
            .map(|at| call.importer.elements.get(vector, at))
            .collect()
    }

    fn by_scale(&self, x: Var<'g>, axis: usize, scale: Var<'g>) -> Stretch<'g> {
        let parts = self.call.real(scale).map(|scale| scale * SCALE_PARTS);
        let size = match parts.filter(|parts| parts.fract() == 0.0 && (1.0..1e9).contains(parts)) {
            Some(parts) => x.size(axis) * parts as i64 / SCALE_PARTS as i64,
            // In float32, 10 times 0.7 is 7, as it is for PyTorch and ONNX Runtime.
            None => {
                let scale = self
                    .call
                    .draft
                    .check(scale, scale.gt(0), "expected scales above 0");
                (x.size(axis).cast(DType::F32) * scale.cast(DType::F32)).cast(DType::I64)
            }
        };
        let gained = scale.cast(self.real);
        Stretch {
            axis,
            size,
            gained,
            per: gained.scalar_like(1),
        }
    }

    fn by_sizes(
        &self,
        x: Var<'g>,
        axes: &[usize],
        sizes: Vec<Var<'g>>,
    ) -> Result<Vec<Stretch<'g>>> {
        let stretch = |(&axis, size): (&usize, Var<'g>)| Stretch {
            axis,
            size,
            gained: size.cast(self.real),
            per: x.size(axis).cast(self.real),
        };
        let stretches: Vec<_> = axes.iter().zip(sizes).map(stretch).collect();
        let policies = [
            ("stretch", None),
            ("not_larger", Some(true)),
            ("not_smaller", Some(false)),
        ];
        let Some(is_least) = self.call.choice("keep_aspect_ratio_policy", &policies)? else {
            return Ok(stretches);
        };
        let scales = stretches.iter().map(|it| it.gained / it.per);
        let common = scales.reduce(|a, b| if is_least { a.minimum(b) } else { a.maximum(b) });
        let uniform = |stretch: &Stretch<'g>| {
            let scale = common?;
            Some(Stretch {
                axis: stretch.axis,
                size: (stretch.per * scale + 0.5).cast(DType::I64),
                gained: scale,
                per: scale.scalar_like(1),
            })
        };
        Ok(stretches.iter().filter_map(uniform).collect())
    }

    fn stretches(&self, x: Var<'g>) -> Result<Vec<Stretch<'g>>> {
        let call = self.call;
        let axes: Vec<_> = match call.ints("axes").filter(|axes| !axes.is_empty()) {
            Some(axes) => resolve_axes(axes, x.rank())?,
            None => (0..x.rank()).collect(),
        };
        let is_repeated = (0..axes.len()).any(|at| axes[..at].contains(&axes[at]));
        ensure!(!is_repeated, Invalid, "an axis is listed twice in {axes:?}");
        if let Some(sizes) = self.given(3) {
            return self.by_sizes(
                x,
                &axes,
                self.elements(sizes.cast(DType::I64), axes.len(), "sizes"),
            );
        }
        let scales = match call.floats("scales") {
            [] => self.given(if call.opset < 11 { 1 } else { 2 }),
            scales => Some(call.g.tensor(scales)),
        };
        let Some(scales) = scales else {
            bail!(Invalid, "expected scales or sizes")
        };
        let scales = self.elements(scales, axes.len(), "scales");
        Ok(axes
            .iter()
            .zip(scales)
            .map(|(&axis, scale)| self.by_scale(x, axis, scale))
            .collect())
    }

    /// The start and the end of the part that is read of each of `count` axes, if the node crops.
    fn regions(&self, count: usize) -> Option<Vec<[Var<'g>; 2]>> {
        let edges = self.given(1).filter(|_| self.mapping == Mapping::TfCrop)?;
        let edges = self.elements(edges.cast(self.real), 2 * count, "edges of the region");
        Some(
            (0..count)
                .map(|at| [edges[at], edges[count + at]])
                .collect(),
        )
    }

    /// The position in the input of each position of the result. `region` is the part that is read.
    fn sources(&self, x: Var<'g>, stretch: &Stretch<'g>, region: [Var<'g>; 2]) -> Var<'g> {
        let positions = self.call.g.range(stretch.size).cast(self.real);
        let old = x.size(stretch.axis).cast(self.real);
        let new = stretch.size.cast(self.real);
        let unscaled = |x: Var<'g>| x * stretch.per / stretch.gained;
        let centred = unscaled(positions + 0.5) - 0.5;
        let aligned = positions * (old - 1) / (new - 1).maximum(1);
        match self.mapping {
            Mapping::HalfPixel => centred,
            Mapping::HalfPixelSymmetric => centred + (old - unscaled(new)) * 0.5,
            Mapping::PytorchHalfPixel => new.gt(1).select(centred, 0),
            Mapping::AlignCorners => aligned,
            Mapping::Asymmetric => unscaled(positions),
            Mapping::TfHalfPixel => unscaled(positions + 0.5),
            Mapping::TfCrop => {
                let [start, end] = region;
                new.gt(1).select(aligned, (old - 1) * 0.5) * (end - start) + start * (old - 1)
            }
        }
    }

    fn nearest(&self, stretch: &Stretch<'g>, sources: Var<'g>) -> Result<Var<'g>> {
        if self.call.opset < 11 {
            return Ok(stretch
                .gained
                .lt(stretch.per)
                .select(sources.ceil(), sources.floor()));
        }
        let roundings = [
            ("round_prefer_floor", Rounding::PreferFloor),
            ("round_prefer_ceil", Rounding::PreferCeil),
            ("floor", Rounding::Floor),
            ("ceil", Rounding::Ceil),
        ];
        Ok(match self.call.choice("nearest_mode", &roundings)? {
            Rounding::PreferFloor => (sources - 0.5).ceil(),
            Rounding::PreferCeil => (sources + 0.5).floor(),
            Rounding::Floor => sources.floor(),
            Rounding::Ceil => sources.ceil(),
        })
    }

    /// Weighs the neighbours of each of the `sources`.
    fn interpolated(&self, x: Var<'g>, stretch: &Stretch<'g>, sources: Var<'g>) -> Var<'g> {
        let call = self.call;
        let axis = stretch.axis;
        let after = x.rank().saturating_sub(axis);
        let radius = self.filter.radius();
        // Against aliasing, the filter widens as the axis shrinks.
        let shrink = call
            .flag("antialias", false)
            .then(|| (stretch.gained / stretch.per).minimum(1));
        let reach = shrink.map_or(call.draft.int(radius), |shrink| {
            let wanted = (radius as f64 / shrink).ceil().cast(DType::I64);
            stretch.size.gt(0).select(wanted, radius)
        });
        let offsets = call.g.range(reach * 2) - (reach - 1);
        let floor = sources.floor().unsqueeze(1);
        let neighbours = floor.cast(DType::I64) + offsets;
        let distances = offsets.cast(self.real) - (sources.unsqueeze(1) - floor);
        let mut weights = self
            .filter
            .weight(shrink.map_or(distances, |shrink| distances * shrink));
        let indices = neighbours.clip(0, x.size(axis) - 1);
        let excludes = call.flag("exclude_outside", false);
        if excludes {
            weights = indices.equal(neighbours).select(weights, 0);
        }
        if excludes || shrink.is_some() {
            let total = weights.sum(1).unsqueeze(1);
            weights = weights / total.equal(0).select(1, total);
        }
        if shrink.is_some() {
            return (x.gather(axis, indices) * weights.widen_to(after + 1)).sum(axis + 1);
        }
        let term = |tap: i64| {
            x.gather(axis, indices.gather(1, tap)) * weights.gather(1, tap).widen_to(after)
        };
        (1..2 * radius).fold(term(0), |sum, tap| sum + term(tap))
    }

    fn is_unchanged(&self, x: Var<'g>, stretch: &Stretch<'g>) -> bool {
        let draft = self.call.draft;
        let keeps_size = draft.content(stretch.size) == draft.dim(x, stretch.axis);
        let keeps_scale = self
            .call
            .real(stretch.gained)
            .is_none_or(|gained| gained == 1.0);
        keeps_size && keeps_scale && !matches!(self.mapping, Mapping::TfCrop | Mapping::TfHalfPixel)
    }
}

/// The values of `dtype` that are nearest to floats.
fn saturated(x: Var<'_>, dtype: DType) -> Var<'_> {
    if dtype.is_float() {
        return x.cast(dtype);
    }
    let (least, greatest) = dtype.value_range();
    x.round().clip(least as f64, greatest as f64).cast(dtype)
}

pub(super) fn resize<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let given = call.ranked(0, 1)?;
    let resizer = Resizer::new(call)?;
    let stretches = resizer.stretches(given)?;
    let regions = resizer.regions(stretches.len());
    let is_nearest = resizer.filter == Filter::Nearest;
    let mut x = if is_nearest {
        given
    } else {
        given.cast(resizer.real)
    };
    let mut is_outside = None;
    for (at, stretch) in stretches.iter().enumerate() {
        if resizer.is_unchanged(x, stretch) {
            continue;
        }
        let whole = [0, 1].map(|edge| stretch.per.scalar_like(edge));
        let region = regions.as_ref().map_or(whole, |regions| regions[at]);
        let sources = resizer.sources(x, stretch, region);
        let last = x.size(stretch.axis) - 1;
        if resizer.mapping == Mapping::TfCrop {
            let here = sources.lt(0) | sources.gt(last.cast(resizer.real));
            let here = here.widen_to(given.rank() - stretch.axis);
            is_outside = Some(is_outside.map_or(here, |earlier| here | earlier));
        }
        x = if is_nearest {
            let indices = resizer.nearest(stretch, sources)?.cast(DType::I64);
            x.gather(stretch.axis, indices.clip(0, last))
        } else {
            resizer.interpolated(x, stretch, sources)
        };
    }
    if let Some(is_outside) = is_outside {
        let filler = call.g.constant(call.float("extrapolation_value", 0.0));
        x = is_outside.select(filler.cast(x.dtype()), x);
    }
    one(if is_nearest {
        x
    } else {
        saturated(x, given.dtype())
    })
}
