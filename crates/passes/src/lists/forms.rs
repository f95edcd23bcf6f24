//! The forms in which tensors hold a list, and the operators on each.

use unspool_ir::{Builder, DType, Draft, Type, Var, error, resolve_index};

use crate::lengths::from_start;
use crate::tuples::choose;

const OUT_OF_RANGE: &str = "the position is out of range for the list";

/// A list, as values of the new graph.
#[derive(Clone)]
pub(super) enum Form<T> {
    Separate(Vec<T>),
    /// Elements of one shape, stacked.
    Uniform(T),
    /// Elements padded to one shape and stacked, and their own shapes as int64 `[count, rank]`.
    Ragged(T, T),
}

impl<T: Copy> Form<T> {
    pub fn map<U>(&self, convert: impl Fn(T) -> U) -> Form<U> {
        match self {
            Self::Separate(elements) => {
                Form::Separate(elements.iter().copied().map(convert).collect())
            }
            Self::Uniform(rows) => Form::Uniform(convert(*rows)),
            Self::Ragged(rows, shapes) => Form::Ragged(convert(*rows), convert(*shapes)),
        }
    }
}

/// A list in its most general form. See [`Form::Ragged`].
#[derive(Clone, Copy)]
pub(super) struct Padded<'g> {
    pub rows: Var<'g>,
    pub shapes: Var<'g>,
}

impl<'g> Padded<'g> {
    /// Elements of one shape, given stacked.
    pub fn uniform(rows: Var<'g>) -> Self {
        let g = rows.builder();
        let sizes = rows.sizes();
        let shape = if sizes.len() > 1 {
            g.stack(0, &sizes[1..])
        } else {
            g.zeros(DType::I64, [0])
        };
        let shapes = shape.expand([sizes[0], shape.size(0)]);
        Self { rows, shapes }
    }

    fn single(element: Var<'g>) -> Self {
        Self::uniform(element.unsqueeze(0))
    }

    /// The elements of all `parts`, of which there is at least one.
    pub fn chain(parts: &[Self]) -> Self {
        let g = parts[0].rows.builder();
        let mut rows: Vec<_> = parts.iter().map(|part| part.rows).collect();
        for axis in 1..rows[0].rank() {
            let sizes = rows.iter().map(|part| part.size(axis));
            let largest = sizes.fold(g.constant(0_i64), Var::maximum);
            for part in &mut rows {
                *part = part.pad(axis, 0, largest - part.size(axis), 0);
            }
        }
        let shapes: Vec<_> = parts.iter().map(|part| part.shapes).collect();
        Self {
            rows: g.concat(0, &rows),
            shapes: g.concat(0, &shapes),
        }
    }

    /// With some of the elements, which `pick` takes along the first axis.
    fn map(self, pick: impl Fn(Var<'g>) -> Var<'g>) -> Self {
        Self {
            rows: pick(self.rows),
            shapes: pick(self.shapes),
        }
    }

    pub fn into_form(self) -> Form<Var<'g>> {
        Form::Ragged(self.rows, self.shapes)
    }
}

impl<'g> Form<Var<'g>> {
    /// `like` is the type of the list, which says what an empty one holds.
    pub fn padded(&self, g: Builder<'g>, like: &Type) -> Padded<'g> {
        match (self, like) {
            (Self::Separate(elements), Type::List(dtype, shape)) if elements.is_empty() => {
                let rank = shape.as_ref().map_or(0, |shape| shape.len());
                Padded::uniform(g.zeros(*dtype, vec![0; 1 + rank]))
            }
            (Self::Separate(elements), _) => {
                let parts: Vec<_> = elements.iter().copied().map(Padded::single).collect();
                Padded::chain(&parts)
            }
            (&Self::Uniform(rows), _) => Padded::uniform(rows),
            (&Self::Ragged(rows, shapes), _) => Padded { rows, shapes },
        }
    }

    /// Without a `position`, at the end.
    pub fn insert(self, element: Var<'g>, position: Option<Var<'g>>, like: &Type) -> Self {
        let draft = Draft::of(element);
        if let Self::Separate(elements) = &self {
            let count = elements.len() as i64;
            let known = position.map_or(Some(count), |at| draft.content(at).fixed());
            if let Some(at) = known.filter(|at| (-count..=count).contains(at)) {
                let at = if at < 0 { at + count } else { at };
                let (before, after) = elements.split_at(at as usize);
                return Self::Separate([before, &[element], after].concat());
            }
        }
        let old = self.padded(element.builder(), like);
        let new = Padded::single(element);
        let Some(at) = position else {
            return Padded::chain(&[old, new]).into_form();
        };
        let count = old.rows.size(0);
        let at = draft.check(at, at.ge(-count) & at.le(count), OUT_OF_RANGE);
        let before = old.map(|x| x.slice(0, 0, at));
        let after = old.map(|x| x.slice(0, at, i64::MAX));
        Padded::chain(&[before, new, after]).into_form()
    }

    pub fn erase(self, position: Var<'g>, like: &Type) -> Self {
        let g = position.builder();
        let draft = Draft::of(position);
        let known = draft.content(position).fixed();
        if let Self::Separate(elements) = &self
            && let Some(at) = known.and_then(|at| resolve_index(at, elements.len()).ok())
        {
            return Self::Separate([&elements[..at], &elements[at + 1..]].concat());
        }
        let without = |all: Var<'g>| {
            let count = all.size(0);
            let is_inside = position.ge(-count) & position.lt(count);
            let all = draft.check(all, is_inside, OUT_OF_RANGE);
            // Taking from either end copies nothing.
            match known {
                Some(-1) => all.slice(0, 0, -1),
                Some(0) => all.slice(0, 1, i64::MAX),
                _ => {
                    let at = from_start(position, count);
                    g.concat(0, &[all.slice(0, 0, at), all.slice(0, at + 1, i64::MAX)])
                }
            }
        };
        if let Self::Uniform(rows) = self {
            return Self::Uniform(without(rows));
        }
        self.padded(g, like).map(without).into_form()
    }

    /// The element at a position. There is none once the draft has failed.
    pub fn at(self, position: Var<'g>) -> Vec<Var<'g>> {
        match self {
            Self::Separate(elements) if elements.is_empty() => {
                vec![Draft::of(position).fail(error!(Invalid, "the list is empty"))]
            }
            Self::Separate(elements) => {
                let options: Vec<_> = elements.into_iter().map(|x| vec![x]).collect();
                choose(position, &options)
            }
            Self::Uniform(rows) => vec![rows.gather(0, position)],
            Self::Ragged(rows, shapes) => {
                let mut element = rows.gather(0, position);
                let shape = shapes.gather(0, position);
                for axis in 0..element.rank() {
                    element = element.slice(axis, 0, shape.gather(0, axis));
                }
                vec![element]
            }
        }
    }

    pub fn join(self, g: Builder<'g>, axis: usize, new_axis: bool) -> Var<'g> {
        let (rows, shapes) = match self {
            Self::Separate(elements) if new_axis => return g.stack(axis, &elements),
            Self::Separate(elements) => return g.concat(axis, &elements),
            Self::Uniform(rows) => (rows, None),
            Self::Ragged(rows, shapes) => (rows, Some(shapes)),
        };
        let draft = Draft::of(rows);
        let mut rows = draft.check(rows, rows.size(0).gt(0), "an empty list cannot be joined");
        if let Some(shapes) = shapes {
            let free_axis = if new_axis { -1 } else { axis as i64 };
            let may_differ = g.range(rows.rank() - 1).equal(free_axis);
            let fit = shapes.equal(Padded::uniform(rows).shapes) | may_differ;
            rows = draft.check(rows, fit, "the elements of the list differ in shape");
        }
        let stacked = rows.move_axis(0, axis);
        if new_axis {
            return stacked;
        }
        let joined = stacked.flatten(axis, axis + 1);
        match shapes {
            Some(shapes) => without_padding(joined, axis, shapes.gather(1, axis), rows),
            None => joined,
        }
    }
}

/// `joined` is the padded `rows` joined along an axis, on which their own sizes are `sizes`.
fn without_padding<'g>(joined: Var<'g>, axis: usize, sizes: Var<'g>, rows: Var<'g>) -> Var<'g> {
    let g = joined.builder();
    // Each padded position tells its place in the result where it is. Padding tells a spare one.
    let total = sizes.sum(0);
    let offsets = g.range(rows.size(axis + 1));
    let starts = (sizes.cumsum(0) - sizes).unsqueeze(1);
    let is_real = offsets.lt(sizes.unsqueeze(1));
    let places = is_real.select(starts + offsets, total);
    let positions = g.range(joined.size(axis));
    let unknown = g.zeros(DType::I64, [total + 1]);
    let sources = unknown.scatter(0, places.flatten(0, 1), positions);
    joined.gather(axis, sources.slice(0, 0, total))
}
