//! Convolution and pooling along a joined axis.
//!
//! The examples are moved apart once, far enough for all the windows that follow. Each of those then
//! slides over one long input, whose gaps hold its padding.

use std::collections::HashMap;
use std::rc::Rc;

use unspool_ir::{Graph, Node, Op, ValueId, Window};

use super::Joiner;
use super::layout::{Layout, Rows, Spacing};

/// Past this, examples are moved apart again rather than left so far apart from the start.
const MAX_SPACING: usize = 1 << 12;

/// How a window moves along one axis.
#[derive(Clone, Copy)]
struct Slide {
    stride: usize,
    before: usize,
    after: usize,
    span: usize,
}

impl Slide {
    fn of(graph: &Graph, node: &Node, axis: usize) -> Option<Self> {
        let at = axis.checked_sub(2)?;
        let (window, taps): (&Window, _) = match &node.op {
            Op::Conv { window, .. } => (window, graph.shape(node.inputs[1])[axis].size()?),
            Op::Pool { window, kernel, .. } => (window, kernel[at]),
            _ => return None,
        };
        let (before, after) = window.pads[at];
        let slide = Self {
            stride: window.strides[at],
            before,
            after,
            span: window.span(at, taps),
        };
        [slide.stride, before, after, slide.span]
            .iter()
            .all(|&size| size <= MAX_SPACING)
            .then_some(slide)
    }

    /// An example of `n` rows gives `(n + excess) / stride`.
    fn excess(self) -> i64 {
        (self.before + self.after + self.stride) as i64 - self.span as i64
    }

    /// What the input needs, for a result that needs `later`.
    fn need(self, later: Spacing) -> Spacing {
        let for_result = (self.stride * later.gap).saturating_add_signed(self.excess() as isize);
        Spacing {
            align: self.stride * later.align,
            gap: for_result.max(self.before).max(self.after),
        }
    }

    fn result_spacing(self, given: Spacing) -> Spacing {
        let free = given.gap.saturating_add_signed(-self.excess() as isize);
        Spacing {
            align: given.align / self.stride,
            gap: free.div_ceil(self.stride),
        }
    }
}

/// The spacing that each value is wanted in, and the layouts that have been made for that.
pub(super) struct Spacings<'g> {
    needs: HashMap<ValueId, Spacing>,
    /// By the address of the compact layout.
    spaced: HashMap<(*const Layout<'g>, Spacing), Rc<Layout<'g>>>,
    /// By the address of the input's layout, the stride and the excess.
    results: HashMap<(*const Layout<'g>, usize, i64), Rc<Layout<'g>>>,
    pub spare_rows: usize,
}

/// A guess at the axis that will be joined. A wrong one only costs a move.
fn last_unfixed_axis(graph: &Graph, value: ValueId) -> Option<usize> {
    graph
        .shape(value)
        .iter()
        .rposition(|dim| dim.fixed().is_none())
}

impl Spacings<'_> {
    /// Follows the needs of the windows backwards through the graph.
    pub fn new(graph: &Graph) -> Self {
        let mut spacings = Self {
            needs: HashMap::new(),
            spaced: HashMap::new(),
            results: HashMap::new(),
            spare_rows: 0,
        };
        for node in graph.body.nodes.iter().rev() {
            let later = spacings.need(node.outputs[0]);
            let unfixed_size = |value| Some(&graph.shape(value)[last_unfixed_axis(graph, value)?]);
            let axis = node
                .inputs
                .first()
                .and_then(|&x| last_unfixed_axis(graph, x));
            let slide = axis.and_then(|axis| Slide::of(graph, node, axis));
            if let Some(slide) = slide {
                spacings.add_need(node.inputs[0], slide.need(later));
            } else if !matches!(node.op, Op::Recurrent(_) | Op::Scan(_)) && later != Spacing::NONE {
                let keeps_size =
                    |input: &&ValueId| unfixed_size(**input) == unfixed_size(node.outputs[0]);
                for &input in node.inputs.iter().filter(keeps_size) {
                    spacings.add_need(input, later);
                }
            }
        }
        spacings
    }

    pub fn need(&self, value: ValueId) -> Spacing {
        self.needs.get(&value).copied().unwrap_or(Spacing::NONE)
    }

    fn add_need(&mut self, value: ValueId, more: Spacing) {
        let known = self.need(value);
        // The least common multiple.
        let mut multiples = (1..=known.align).map(|times| times * more.align);
        let align = multiples
            .find(|it| it.is_multiple_of(known.align))
            .unwrap_or(more.align);
        let both = Spacing {
            align,
            gap: known.gap.max(more.gap),
        };
        if both.align.max(both.gap) <= MAX_SPACING {
            self.needs.insert(value, both);
        }
    }
}

impl<'g> Joiner<'g> {
    /// `rows`, far enough apart for one window, and if they must be moved, for those that follow.
    fn spaced_for(&mut self, node: &Node, rows: Rows<'g>, slide: Slide) -> Rows<'g> {
        let own = slide.need(Spacing::NONE);
        if rows.layout.spacing.unwrap_or(Spacing::NONE).covers(own) {
            return rows;
        }
        let spacing = Some(self.windows.need(node.inputs[0]))
            .filter(|all| all.covers(own))
            .unwrap_or(own);
        let dim = &self.source.shape(node.inputs[0])[rows.axis];
        let compact = self.layout(dim, rows.layout.lengths);
        self.windows.spare_rows = self.windows.spare_rows.max(spacing.gap + spacing.align);
        let layout = self.windows.spaced.entry((Rc::as_ptr(&compact), spacing));
        rows.moved_to(layout.or_insert_with(|| Layout::spaced(compact.lengths, spacing).0))
    }

    pub(super) fn window(&mut self, node: &Node) -> Option<()> {
        let axis = self.ragged_axis(node.inputs[0])?;
        let slide = Slide::of(self.source, node, axis)?;
        let shared =
            |&weights: &ValueId| self.even(weights).filter(|it| !it.each).map(|it| it.data);
        let weights: Vec<_> = node.inputs[1..].iter().map(shared).collect::<Option<_>>()?;
        let mut rows = self.rows_of(node.inputs[0])?;
        let least = slide.stride as i64 - slide.excess();
        let fits = rows.layout.lengths.ge(least);
        rows.data = self
            .draft
            .check(rows.data, fits, "an example is shorter than the window");
        rows = self.spaced_for(node, rows, slide);
        if slide.before + slide.after > 0 {
            rows = rows.filled(node.op.window_padding());
        }
        let data = self
            .draft
            .apply(node.op.clone(), &[&[rows.data], &weights[..]].concat());

        let given = rows.layout;
        let layout = if (slide.stride, slide.excess()) == (1, 0) {
            given
        } else {
            let key = (Rc::as_ptr(&given), slide.stride, slide.excess());
            let make = || {
                let lengths = (given.lengths + slide.excess()).maximum(0) / slide.stride;
                let spacing = slide.result_spacing(given.spacing.unwrap_or(Spacing::NONE));
                Layout::new(
                    lengths,
                    given.starts / slide.stride,
                    data.size(axis),
                    Some(spacing),
                )
            };
            self.windows.results.entry(key).or_insert_with(make).clone()
        };
        // So that a range or a constant of this size can be joined.
        self.layout(&self.source.shape(node.outputs[0])[axis], layout.lengths);
        self.set_rows(node, Rows { data, axis, layout })
    }
}
