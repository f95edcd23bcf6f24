//! A layer's weights as panels. The units are cut into blocks one panel wide, and a block's gates
//! follow each other, so that a step can finish a block while its sums are in the nearest cache.

use std::ops::Range;
use std::sync::Arc;

use unspool_ir::{Cell, Layout, Recurrent, RecurrentOperands, Result};

use crate::context::Context;
use crate::kernels::weights::Packed;
use crate::memory::View;
use crate::panels::{Panels, Recipe, Source};
use crate::widths::panel_width;

/// A layer's operands. Only the lengths are not on the device.
pub(super) type Operands<'a> = RecurrentOperands<Option<&'a View>>;

const PANELS_PER_DIRECTION: usize = 4;

pub(super) struct Weights {
    panels: Arc<[Panels]>,
    pub units: usize,
    /// Of `h`: the units, or the projection's size.
    pub width: usize,
}

/// One direction's weights. What the layer lacks has no columns.
#[derive(Clone, Copy)]
pub(super) struct Direction<'a> {
    pub input: &'a Panels,
    pub hidden: &'a Panels,
    /// An LSTM's projection, or the candidate of a GRU that resets before its product.
    pub second: &'a Panels,
    /// Held as the biases of three gates.
    pub peepholes: &'a Panels,
}

/// One direction's part of an operand, with its memory.
struct Part<'a>(Source<'a>, Layout);

/// Packs some gates of `weights: [gates * units, depth]` and `biases: [gates * units]`.
fn pack_gates(
    weights: Option<&Part>,
    biases: Option<&Part>,
    gates: Range<usize>,
    units: usize,
) -> Result<Panels> {
    let depth = weights.map_or(0, |weights| weights.1.shape[1]);
    let source = weights.map_or(Source::Floats(&[]), |weights| weights.0);
    let mut panels = Panels::new(
        source,
        depth,
        gates.len() * units.next_multiple_of(panel_width()),
    )?;
    for (place, gate) in gates.clone().enumerate() {
        let own = |layout: &Layout| layout.narrowed(0, gate * units, units);
        if let Some(Part(values, layout)) = weights {
            panels.set_weights(*values, &own(layout).matrices(true), place, gates.len());
        }
        if let Some(Part(Source::Floats(values), layout)) = biases {
            panels.set_biases(values, &own(layout), place, gates.len());
        }
    }
    Ok(panels)
}

fn pack_direction(
    cell: Cell,
    given: &Operands,
    direction: usize,
    units: usize,
    as_bytes: bool,
) -> Result<[Panels; PANELS_PER_DIRECTION]> {
    fn part(view: Option<&View>, direction: usize, as_bytes: bool) -> Option<Part<'_>> {
        view.map(|view| {
            Part(
                Source::new(&view.memory, as_bytes),
                view.layout.at(0, direction),
            )
        })
    }
    let gates = cell.gates();
    let [input_bias, hidden_bias] = [0, gates * units].map(|first| {
        let Part(values, both) = part(given.bias.flatten(), direction, false)?;
        Some(Part(values, both.narrowed(0, first, gates * units)))
    });
    let input = part(given.input_weights, direction, as_bytes);
    let hidden = part(given.hidden_weights, direction, as_bytes);
    let pack_hidden = |gates| pack_gates(hidden.as_ref(), hidden_bias.as_ref(), gates, units);
    let (hidden, second) = match (cell, part(given.projection.flatten(), direction, as_bytes)) {
        (
            Cell::Gru {
                linear_before_reset: false,
            },
            _,
        ) => (pack_hidden(0..2)?, pack_hidden(2..3)?),
        (_, Some(projection)) => (
            pack_hidden(0..gates)?,
            pack_gates(Some(&projection), None, 0..1, projection.1.shape[0])?,
        ),
        (_, None) => (pack_hidden(0..gates)?, Panels::default()),
    };
    let peepholes = match part(given.peepholes.flatten(), direction, false) {
        Some(peepholes) => pack_gates(None, Some(&peepholes), 0..3, units)?,
        None => Panels::default(),
    };
    Ok([
        pack_gates(input.as_ref(), input_bias.as_ref(), 0..gates, units)?,
        hidden,
        second,
        peepholes,
    ])
}

impl Weights {
    pub fn new(
        context: &Context,
        layer: &Recurrent,
        given: &Operands,
        packed: &Packed,
    ) -> Result<Self> {
        let hidden = given
            .hidden_weights
            .expect("the weights are on the device")
            .shape();
        let units = hidden[1] / layer.cell.gates();
        let recipe = Recipe::Recurrent {
            cell: layer.cell,
            has_bias: given.bias.is_some(),
            has_peepholes: given.peepholes.is_some(),
        };
        let panels = packed.get(context, recipe, || {
            let mut all = Vec::new();
            for direction in 0..layer.direction.count() {
                all.extend(pack_direction(
                    layer.cell,
                    given,
                    direction,
                    units,
                    packed.as_bytes,
                )?);
            }
            Ok(all)
        })?;
        Ok(Self {
            panels,
            units,
            width: hidden[2],
        })
    }

    pub fn direction(&self, direction: usize) -> Direction<'_> {
        let [input, hidden, second, peepholes] =
            &self.panels.as_chunks::<PANELS_PER_DIRECTION>().0[direction];
        Direction {
            input,
            hidden,
            second,
            peepholes,
        }
    }

    /// The blocks of units.
    pub fn blocks(&self) -> usize {
        self.units.div_ceil(panel_width())
    }
}
