//! Reads short lines of text with ddddocr's default model (MIT), a quantised CNN and BiLSTM. The published file and
//! a CTC decoder become one model, which is batched over the images' widths and exported.
//!
//!     cargo xtask fetch ddddocr-int8
//!     magick line.png -resize x64 -depth 8 -strip line.pgm
//!     cargo run --release --example ocr -- line.pgm other.pgm

use std::path::Path;

use anyhow::{Context, Result, ensure};
use unspool::{Batching, DType, Device, ExportOptions, Model, Session, Tensor, axes, greedy_ctc};

const FOLDER: &str = "target/published/ddddocr-int8";
const EXPORT: &str = "target/ocr.onnx";
pub const HEIGHT: usize = 64;
const BLANK: i64 = 0;

/// The model from a batch of grey images to the numbers of their characters.
pub fn reader(folder: &Path) -> Result<Model> {
    let recogniser = Model::load(folder.join("model.onnx"))?;
    let one_image = Model::build(|g| {
        let image = g.input("image", DType::U8, axes![HEIGHT, "width"]);
        let scaled = image.cast(DType::F32).unsqueeze(0).unsqueeze(0) / 255;
        let outputs = recogniser.call(g, [("input1", scaled)]);
        let scores = outputs[&recogniser.outputs()[0].name].squeeze(1);
        g.output("characters", greedy_ctc(scores, BLANK).tokens);
    })?;
    Ok(one_image.batch(Batching::new().ragged("width"))?)
}

/// The text of each image.
pub fn read(folder: &Path, session: &mut Session, images: &[Tensor]) -> Result<Vec<String>> {
    let table = std::fs::read_to_string(folder.join("table.txt"))?;
    let characters: Vec<_> = table.lines().collect();
    let text = |numbers: &Tensor| {
        let numbers = numbers.to_vec::<i64>().into_iter();
        numbers.map(|number| characters[number as usize]).collect()
    };
    let results = session.run_sequences(images)?;
    Ok(results
        .iter()
        .map(|result| text(&result["characters"]))
        .collect())
}

/// A binary PGM file with one byte for each pixel and no comments.
pub fn parse_pgm(bytes: &[u8]) -> Result<Tensor> {
    let words = bytes
        .split(u8::is_ascii_whitespace)
        .filter(|word| !word.is_empty());
    let header: Vec<_> = words.take(4).map(String::from_utf8_lossy).collect();
    ensure!(
        header.len() == 4 && header[0] == "P5" && header[3] == "255",
        "expected a binary PGM file of 8 bits"
    );
    let [width, height] = [header[1].parse::<usize>()?, header[2].parse()?];
    let first = bytes
        .len()
        .checked_sub(width.saturating_mul(height))
        .context("it is cut short")?;
    Ok(Tensor::new([height, width], bytes[first..].to_vec())?)
}

fn main() -> Result<()> {
    let paths: Vec<_> = std::env::args().skip(1).collect();
    ensure!(
        !paths.is_empty(),
        "give some PGM images, {HEIGHT} pixels high"
    );
    let image = |path: &String| parse_pgm(&std::fs::read(path)?).context(path.clone());
    let images = paths.iter().map(image).collect::<Result<Vec<_>>>()?;
    let folder = Path::new(FOLDER);
    let model = reader(folder)?;
    let device = Device::auto()?;
    let texts = read(folder, &mut Session::new(&model, &device)?, &images)?;
    for (path, text) in paths.iter().zip(texts) {
        println!("{path}: {text}");
    }
    model.export(EXPORT, &ExportOptions::new())?;
    eprintln!("ran on {device}; the batched reader is in {EXPORT}");
    Ok(())
}
