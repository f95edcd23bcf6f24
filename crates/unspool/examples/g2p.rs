//! Spells English words as phonemes, with the pretrained GRU encoder-decoder of `g2p-en` (Apache-2.0).
//!
//!     cargo xtask fetch g2p
//!     cargo run --release --example g2p -- hello knight activationist
//!
//! The model is written for one word. All the words are decoded as one batch, and the whole batched beam search is
//! exported as one ONNX file.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use unspool::nn::{Embedding, GruCell, Linear, Recurrent};
use unspool::{
    Batching, DType, Device, ExportOptions, Model, NamedTensors, Search, Session, Tensor, Weights,
};
use unspool::{arrays, beam_search, greedy_search};

const WEIGHTS: &str = "target/published/g2p/weights.npz";
const EXPORT: &str = "target/g2p.onnx";
const END_OF_WORD: i64 = 2;
const FIRST_PHONEME: usize = 4;
const VOWELS: &str = "AA AE AH AO AW AY EH ER EY IH IY OW OY UH UW";
const OTHERS: &str = "UW B CH D DH F G HH JH K L M N NG P R S SH T TH V W Y Z ZH";

/// The checkpoint's arrays under PyTorch's names.
pub fn load_weights(path: &Path) -> Result<Weights> {
    let rename = |name: &str| match name.split('_').collect::<Vec<_>>()[..] {
        [module, "emb"] => format!("{module}.embedding.weight"),
        [module, kind, ref side @ ..] => {
            let (kind, layer) = (
                if kind == "w" { "weight" } else { "bias" },
                if module == "enc" { "_l0" } else { "" },
            );
            format!("{module}.{}{layer}", [&[kind], side].concat().join("_"))
        }
        _ => name.into(),
    };
    let arrays = arrays::read_npz(path).context("run `cargo xtask fetch g2p` first")?;
    Ok(arrays
        .into_iter()
        .map(|(name, tensor)| (rename(&name), tensor))
        .collect())
}

/// From the `letters` of one word to its `phonemes`, greedily or by a beam search.
pub fn one_word(weights: &Weights, beam: Option<usize>) -> Result<Model> {
    let (letter_vectors, encoder) = (
        Embedding::load(&weights.module("enc.embedding"))?,
        Recurrent::load(&weights.module("enc"))?,
    );
    let (phoneme_vectors, decoder) = (
        Embedding::load(&weights.module("dec.embedding"))?,
        GruCell::load(&weights.module("dec"))?,
    );
    let head = Linear::load(&weights.module("fc"))?;
    Ok(Model::build(|g| {
        let letters = g.input("letters", DType::I64, ["time"]);
        let start = encoder
            .forward(letter_vectors.forward(letters))
            .last_state();
        let step = |state, last| {
            let state = decoder.step(state, phoneme_vectors.forward(last));
            (state, head.forward(state))
        };
        let search = Search::new(2, 3, 20);
        match beam {
            None => g.output("phonemes", greedy_search(g, start, search, step)),
            Some(beam) => g.output(
                "phonemes",
                beam_search(g, start, search.beam(beam), step)
                    .tokens
                    .squeeze(0),
            ),
        }
    })?)
}

pub fn letters(word: &str) -> Result<Tensor> {
    ensure!(
        word.bytes().all(|byte| byte.is_ascii_alphabetic()),
        "expected only the letters a to z, found '{word}'"
    );
    let ids = word
        .to_lowercase()
        .into_bytes()
        .into_iter()
        .map(|letter| i64::from(letter - b'a') + 3);
    Ok(Vec::from_iter(ids.chain([END_OF_WORD])).into())
}

/// In ARPAbet.
pub fn spelling(result: &NamedTensors) -> String {
    let stressed = VOWELS
        .split(' ')
        .flat_map(|vowel| (0..3).map(move |stress| format!("{vowel}{stress}")));
    let mut symbols: Vec<_> = stressed
        .chain(OTHERS.split(' ').map(String::from))
        .collect();
    symbols.sort();
    let symbol = |id: i64| {
        (id as usize)
            .checked_sub(FIRST_PHONEME)
            .map_or("?", |index| &symbols[index])
    };
    result["phonemes"]
        .to_vec()
        .into_iter()
        .map(symbol)
        .collect::<Vec<_>>()
        .join(" ")
}

fn main() -> Result<()> {
    let words: Vec<_> = std::env::args().skip(1).collect();
    ensure!(!words.is_empty(), "give some words");
    let (weights, device) = (load_weights(Path::new(WEIGHTS))?, Device::auto()?);
    let sequences = words
        .iter()
        .map(|word| letters(word))
        .collect::<Result<Vec<_>>>()?;
    for (title, beam) in [("greedy", None), ("beam of 4", Some(4))] {
        let batched = one_word(&weights, beam)?.batch(Batching::new().ragged("time"))?;
        for (word, result) in words
            .iter()
            .zip(Session::new(&batched, &device)?.run_sequences(&sequences)?)
        {
            println!("{title:10} {word:14} {}", spelling(&result));
        }
        if beam.is_some() {
            batched.export(EXPORT, &ExportOptions::new())?;
        }
    }
    eprintln!("ran on {device}; the batched beam search is in {EXPORT}");
    Ok(())
}
