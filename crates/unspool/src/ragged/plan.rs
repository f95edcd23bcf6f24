//! What a model keeps for running examples: the program that joins them, where it has one.

use std::sync::Arc;

use unspool_ir::{Graph, Labels, Op, Result, bail, ensure};
use unspool_passes::{self as passes, Footprint, Form, Padding, Verdict};

use super::examples::Collation;
use crate::model::{Inner, Model};
use crate::pipelines::{self, Processor};

/// A model that takes its examples joined.
pub(crate) struct Joined {
    pub model: Model,
    /// For each input before the lengths: the position of the padded model's, and its form.
    pub inputs: Vec<(usize, Form)>,
    pub outputs: Vec<Form>,
    spare_rows: usize,
    pads: bool,
}

pub(crate) struct Plan {
    /// Or else why examples are padded, and go through the model as it is.
    pub joined: Result<Joined>,
    footprint: Footprint,
}

/// The program for one example that takes the inputs that are `given`, and the loops that keep it from
/// being joined.
fn one_example(
    collation: &Collation,
    given: &[bool],
    processor: Processor,
) -> Result<(Graph, Vec<Verdict>)> {
    // The reference checks all of this, so it runs the padded model.
    ensure!(
        processor != Processor::Reference,
        Unsupported,
        "this device never joins them"
    );
    ensure!(
        !collation.lengths.is_empty(),
        Unsupported,
        "no input gives lengths"
    );
    // Seeds are numbered along the padded model's batch axis.
    ensure!(
        !collation.model.draws(),
        Unsupported,
        "the model draws random numbers"
    );
    let model = &collation.model;
    if let Some(one) = &model.0.one_example {
        let one = pipelines::with_defaults(one, given, Labels::Trusted)?;
        return pipelines::with_scans(one, processor).map(|(graph, _)| (graph, vec![]));
    }
    let padded = pipelines::plain(model.with_inputs(given, Labels::Trusted)?)?;
    let lengths = collation
        .lengths
        .iter()
        .map(|(at, label)| (model.inputs()[*at].name.as_str(), label.as_str()));
    let padding = Padding {
        label: &collation.label,
        lengths: lengths.collect(),
        outputs: collation.outputs()?,
    };
    let one = pipelines::sharpened(passes::one_example(&padded, &padding)?)?;
    let (one, mut loops) = pipelines::with_scans(one, processor)?;
    // A loop that is left has masks of its own, and batching it again would only add more.
    let has_loops = pipelines::has(&one, |op| *op == Op::Loop);
    loops.retain(|verdict| has_loops && verdict.refusal.is_some());
    Ok((one, loops))
}

fn join(collation: &Collation, one: &Graph) -> Result<Joined> {
    let ports = collation.model.inputs();
    let position =
        |input: &unspool_ir::Input| ports.iter().position(|port| port.name == input.name);
    let positions: Vec<_> = one.inputs.iter().filter_map(position).collect();
    let shared = positions.iter().filter(|&&at| !collation.is_own(at));
    let shared: Vec<_> = shared.map(|&at| ports[at].name.clone()).collect();
    let ragged: Vec<_> = collation
        .lengths
        .iter()
        .map(|(_, label)| label.clone())
        .collect();
    let joined = passes::join(one, &ragged, &shared)?;
    Ok(Joined {
        model: Inner::new(joined.graph)?.into(),
        inputs: positions.into_iter().zip(joined.inputs).collect(),
        outputs: joined.outputs,
        spare_rows: joined.spare_rows,
        pads: joined.pads,
    })
}

impl Plan {
    /// The plan for the inputs that are `given`, which the model keeps.
    pub fn of(collation: &Collation, given: &[bool], processor: Processor) -> Result<Arc<Self>> {
        let make = || {
            // Whatever cannot be joined may still run padded, and is told what is wrong there.
            let one = one_example(collation, given, processor);
            let footprint = match &one {
                Ok((one, _)) => Footprint::new(one, None),
                Err(_) => Footprint::new(&collation.model.0.source, Some(&collation.label)),
            };
            let joined = one.and_then(|(one, loops)| match loops.first() {
                Some(Verdict {
                    name,
                    refusal: Some(reason),
                }) => bail!(Unsupported, "{name} is not compiled: {reason}"),
                _ => join(collation, &one),
            });
            Ok(Self { joined, footprint })
        };
        collation
            .model
            .0
            .prepared
            .plans
            .get(&(given.to_vec(), processor), make)
    }

    /// Whether each example of a batch costs as much as its longest, in some of the work.
    pub fn pads(&self) -> bool {
        self.joined.as_ref().map_or(true, |joined| joined.pads)
    }

    /// An estimate of the memory that an example takes while it runs.
    pub fn bytes(&self, length: usize) -> u64 {
        self.footprint
            .bytes(length + self.joined.as_ref().map_or(0, |joined| joined.spare_rows))
    }
}
