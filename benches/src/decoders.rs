//! Greedy and beam decoding of 256 words, as one batch and one by one.

#[path = "../../crates/unspool/examples/g2p.rs"]
#[expect(dead_code, reason = "only the example's model is used")]
mod g2p;

use anyhow::Result;
use unspool::{Batching, NamedTensors, Session};

use crate::Bench;
use crate::race::{Contender, race, timer};
use crate::report::{number, row, table, times};

const STEMS: &str = "act bright count dream form govern hunt invent join light mark nation open paint question read";
const ENDINGS: &str = "- s ed ing er ers ful less ly ness ment able ist ism ation ability";

fn together(results: &[NamedTensors]) -> NamedTensors {
    results
        .iter()
        .enumerate()
        .map(|(index, result)| (index.to_string(), result["phonemes"].clone()))
        .collect()
}

pub fn run(bench: &Bench) -> Result<()> {
    let weights = g2p::load_weights(&bench.arguments.models.join("g2p/weights.npz"))?;
    let words = STEMS.split(' ').flat_map(|stem| {
        ENDINGS
            .split(' ')
            .map(move |ending| stem.to_string() + ending.trim_matches('-'))
    });
    let words = &words
        .map(|word| g2p::letters(&word))
        .collect::<Result<Vec<_>>>()?;
    let headings = [
        "search",
        "batched",
        "one by one",
        "ratio",
        "dispatches",
        "for 32 of them with the longest",
        "readbacks",
    ];
    table(
        &format!("Spelling {} words, in milliseconds", words.len()),
        &headings,
    );
    for (search, beam) in [("greedy", None), ("beam of 4", Some(4))] {
        if !search.contains(&bench.arguments.only) {
            continue;
        }
        let one = g2p::one_word(&weights, beam)?;
        let batched = one.batch(Batching::new().ragged("time"))?;
        for (path, device) in &bench.devices() {
            let (mut all, mut alone) =
                (Session::new(&batched, device)?, Session::new(&one, device)?);
            let results = all.run_sequences(words)?;
            let counters = all.counters();
            // The trips depend on the longest word and the longest spelling, so the smaller batch has both.
            let longest = [
                (0..words.len()).max_by_key(|&at| words[at].len()),
                (0..words.len()).max_by_key(|&at| results[at]["phonemes"].len()),
            ];
            all.run_sequences(&Vec::from_iter(
                (0..30)
                    .chain(longest.into_iter().flatten())
                    .map(|at| words[at].clone()),
            ))?;
            let fewer = all.counters().dispatches;
            let mut one_by_one = move || {
                words
                    .iter()
                    .map(|word| alone.run([("letters", word)]))
                    .collect::<unspool::Result<Vec<_>>>()
            };
            let contenders = vec![
                Contender {
                    name: "batched",
                    outputs: together(&results),
                    counters,
                    note: String::new(),
                    timer: timer(move || all.run_sequences(words)),
                },
                Contender {
                    name: "alone",
                    outputs: together(&one_by_one()?),
                    counters,
                    note: String::new(),
                    timer: timer(one_by_one),
                },
            ];
            let results = race(bench.arguments.rounds.min(3), contenders)?;
            let timings = [
                number(results.time("batched")),
                number(results.time("alone")),
                times(results.ratio("batched", "alone")),
            ];
            let counts = [counters.dispatches, fewer, counters.readbacks].map(|count| {
                if device.is_gpu() {
                    count.to_string()
                } else {
                    "-".into()
                }
            });
            row(
                &format!("{search}, {path} path"),
                timings.into_iter().chain(counts),
            );
        }
    }
    Ok(())
}
