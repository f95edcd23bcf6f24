//! Where each example lies along a joined axis, and the tables that move rows between such layouts.

use std::cell::OnceCell;
use std::rc::Rc;

use unspool_ir::internal::VarInternals;
use unspool_ir::{DType, Draft, Op, Operand, Reduction, Var};

use crate::batch::value::Value;
use crate::lengths::longest;

/// The free rows between examples, which let one window slide over them all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Spacing {
    /// Each example starts at a multiple of this.
    pub align: usize,
    /// At least this many rows follow each.
    pub gap: usize,
}

impl Spacing {
    pub const NONE: Self = Self { align: 1, gap: 0 };

    pub fn covers(self, needed: Self) -> bool {
        self.align.is_multiple_of(needed.align) && self.gap >= needed.gap
    }
}

/// For each row of a joined axis.
#[derive(Clone, Copy)]
pub(crate) struct Tables<'g> {
    /// Its example.
    pub owners: Var<'g>,
    /// Its position in that example, which is past the end in a gap.
    pub positions: Var<'g>,
}

pub(crate) struct Layout<'g> {
    /// int64 `[batch]`.
    pub lengths: Var<'g>,
    /// The same: the first row of each example.
    pub starts: Var<'g>,
    /// The size of the axis.
    pub total: Var<'g>,
    /// `None` if every row is an example's. Rows in gaps may hold anything.
    pub(super) spacing: Option<Spacing>,
    tables: OnceCell<Tables<'g>>,
}

impl<'g> Layout<'g> {
    pub(super) fn new(
        lengths: Var<'g>,
        starts: Var<'g>,
        total: Var<'g>,
        spacing: Option<Spacing>,
    ) -> Rc<Self> {
        Rc::new(Self {
            lengths,
            starts,
            total,
            spacing,
            tables: OnceCell::new(),
        })
    }

    /// Examples that follow each other directly, `total` rows in all.
    pub fn compact(lengths: Var<'g>, total: Var<'g>) -> Rc<Self> {
        Self::new(lengths, lengths.cumsum(0) - lengths, total, None)
    }

    /// Also gives how many multiples of the alignment each example takes.
    pub(super) fn spaced(lengths: Var<'g>, spacing: Spacing) -> (Rc<Self>, Var<'g>) {
        let blocks = (lengths + (spacing.gap + spacing.align - 1)) / spacing.align;
        let starts = (blocks.cumsum(0) - blocks) * spacing.align;
        let total = blocks.sum(0) * spacing.align;
        (Self::new(lengths, starts, total, Some(spacing)), blocks)
    }

    pub fn tables(&self) -> Tables<'g> {
        *self.tables.get_or_init(|| {
            let (g, total) = (self.total.builder(), self.total);
            // A mark at the start of each example but the first, and then the number of marks so far.
            let later = self.starts.slice(0, 1, i64::MAX).minimum(total);
            let ones = g.constant(1_i64).expand([later.size(0)]);
            let operands = [g.zeros(DType::I64, [total + 1]), later, ones];
            let marks = Draft::of(total).apply(Op::Scatter(0, Some(Reduction::Sum)), &operands);
            let owners = marks.slice(0, 0, total).reshape([total]).cumsum(0);
            Tables {
                owners,
                positions: g.range(total) - self.starts.gather(0, owners),
            }
        })
    }

    /// For each row, its example's element of `numbers`. A scalar is all examples'.
    pub fn by_row(&self, numbers: Var<'g>) -> Var<'g> {
        if numbers.rank() == 0 {
            numbers
        } else {
            numbers.gather(0, self.tables().owners)
        }
    }

    /// Which rows are not in a gap.
    fn inside(&self) -> Var<'g> {
        self.tables().positions.lt(self.by_row(self.lengths))
    }
}

/// A value of all examples, joined along its one ragged axis. It has no batch axis.
#[derive(Clone)]
pub(crate) struct Rows<'g> {
    pub data: Var<'g>,
    pub axis: usize,
    pub layout: Rc<Layout<'g>>,
}

impl<'g> Rows<'g> {
    pub fn with(&self, data: Var<'g>) -> Self {
        Self {
            data,
            ..self.clone()
        }
    }

    /// From `[batch, ...]`, whose examples have at least their lengths on `axis`.
    pub fn from_padded(padded: Var<'g>, axis: usize, layout: Rc<Layout<'g>>) -> Self {
        let Tables { owners, positions } = layout.tables();
        let all = padded.move_axis(axis + 1, 1).flatten(0, 1);
        let data = all
            .gather(0, owners * padded.size(axis + 1) + positions)
            .move_axis(0, axis);
        Self { data, axis, layout }
    }

    /// `[batch, ...]` with `size` on the axis, and anything in the padding. There must be a row if
    /// that has an element.
    pub fn padded(&self, size: Var<'g>) -> Var<'g> {
        let places = self.layout.starts.unsqueeze(1) + size.builder().range(size);
        let places = places.minimum(self.data.size(self.axis) - 1);
        self.data.gather(self.axis, places).move_axis(self.axis, 0)
    }

    pub(in crate::batch) fn to_value(&self) -> Value<'g> {
        let lengths = self.layout.lengths;
        let own = (0..self.data.rank()).map(|axis| (axis == self.axis).then_some(lengths));
        Value::each(self.padded(longest(lengths)), own)
    }

    /// With a row, if it had none.
    pub fn never_empty(&self) -> Self {
        let missing = (self.data.size(self.axis) * -1 + 1).maximum(0);
        self.with(self.data.pad(self.axis, 0, missing, 0))
    }

    /// In another layout of the same lengths.
    pub(super) fn moved_to(&self, layout: &Rc<Layout<'g>>) -> Self {
        if Rc::ptr_eq(layout, &self.layout) {
            return self.clone();
        }
        let places = layout.by_row(self.layout.starts) + layout.tables().positions;
        let data = match layout.spacing {
            None => self.data.gather(self.axis, places),
            Some(_) => self
                .never_empty()
                .data
                .gather(self.axis, layout.inside().select(places, 0)),
        };
        Self {
            data,
            axis: self.axis,
            layout: layout.clone(),
        }
    }

    /// With `filler` in the gaps.
    pub(super) fn filled(&self, filler: impl Into<Operand<'g>>) -> Self {
        let inside = self.layout.inside().widen_to(self.data.rank() - self.axis);
        self.with(inside.select(self.data, filler))
    }
}
