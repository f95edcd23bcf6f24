//! What a model keeps for running examples: the program that joins them, where it has one.

use std::collections::BTreeMap;
use std::sync::Arc;

use unspool_ir::{Error, Graph, Labels, Op, Result, ensure, error};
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
    /// Whether examples must run alone, because padded ones would change each other's results.
    pub runs_alone: bool,
    footprint: Footprint,
}

/// The program for one example.
struct One {
    graph: Graph,
    /// Why it should not be joined.
    obstacle: Option<Error>,
}

/// The one that takes the inputs that are `given`.
fn one_example(collation: &Collation, given: &[bool], processor: Processor) -> Result<One> {
    let model = &collation.model;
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
        !model.draws(),
        Unsupported,
        "the model draws random numbers"
    );
    let Some(kept) = &model.0.one_example else {
        return recovered(collation, given, processor);
    };
    let graph = pipelines::with_defaults(kept, given, Labels::Trusted)?;
    let (graph, _) = pipelines::with_scans(graph, processor)?;
    Ok(One {
        graph,
        obstacle: None,
    })
}

/// Finds the program for one example in a padded one, which is all that a file has.
fn recovered(collation: &Collation, given: &[bool], processor: Processor) -> Result<One> {
    let model = &collation.model;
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
    let graph = pipelines::sharpened(passes::one_example(&padded, &padding)?)?;
    let (graph, verdicts) = pipelines::with_scans(graph, processor)?;
    // A loop that is left has masks of its own, and batching it again would only add more.
    let has_loops = pipelines::has(&graph, |op| *op == Op::Loop);
    let why = |Verdict { name, refusal }| {
        Some(error!(Unsupported, "{name} is not compiled: {}", refusal?))
    };
    let obstacle = verdicts.into_iter().find_map(why).filter(|_| has_loops);
    Ok(One { graph, obstacle })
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

/// Whether it is a file that quantises a tensor under a scale that it takes from all of that tensor.
fn shares_a_scale(model: &Model) -> bool {
    let mut operators = model.0.operators.iter().flat_map(BTreeMap::keys);
    operators.any(|name| {
        [
            "DynamicQuantizeLinear",
            "com.microsoft.DynamicQuantizeMatMul",
        ]
        .contains(&name.as_str())
    })
}

impl Plan {
    /// The plan for the inputs that are `given`, which the model keeps.
    pub fn of(collation: &Collation, given: &[bool], processor: Processor) -> Result<Arc<Self>> {
        let make = || {
            // Whatever cannot be joined may still run padded, and is told what is wrong there.
            let one = one_example(collation, given, processor);
            let footprint = match &one {
                Ok(one) => Footprint::new(&one.graph, None),
                Err(_) => Footprint::new(&collation.model.0.source, Some(&collation.label)),
            };
            let joined = one.and_then(|one| match one.obstacle {
                Some(reason) => Err(reason),
                None => join(collation, &one.graph),
            });
            let runs_alone = joined.is_err() && shares_a_scale(&collation.model);
            Ok(Self {
                joined,
                runs_alone,
                footprint,
            })
        };
        let plans = &collation.model.0.prepared.plans;
        plans.get(&(given.to_vec(), processor), make)
    }

    /// Whether each example of a batch costs as much as its longest, in some of the work.
    pub fn pads(&self) -> bool {
        self.joined.as_ref().map_or(true, |joined| joined.pads)
    }

    /// An estimate of the memory that an example takes while it runs.
    pub fn bytes(&self, length: usize) -> u64 {
        let spare_rows = self.joined.as_ref().map_or(0, |joined| joined.spare_rows);
        self.footprint.bytes(length + spare_rows)
    }
}
