//! Draws every ratio as a bar on a logarithmic axis, so that a loss looks as large as the same gain.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

const LINE: i32 = 17;
/// Where a ratio of 1 is, and the pixels for each doubling.
const EVEN: i32 = 450;
const DOUBLING: f64 = 70.0;
const GAIN: RGBColor = RGBColor(42, 120, 190);
const LOSS: RGBColor = RGBColor(214, 96, 40);

pub fn draw(path: &Path, device: &str, ratios: &[(String, String, f64)]) -> Result<()> {
    let mut sorted = ratios.to_vec();
    sorted.sort_by_key(|(comparison, ..)| ratios.iter().position(|other| other.0 == *comparison));
    let groups: Vec<_> = sorted.chunk_by(|a, b| a.0 == b.0).collect();
    let area = SVGBackend::new(
        path,
        (
            860,
            (LINE as usize * (sorted.len() + 2 * groups.len() + 4)) as u32,
        ),
    )
    .into_drawing_area();
    area.fill(&WHITE)?;
    let text = |words: &str, at, size, align| {
        area.draw_text(
            words,
            &TextStyle::from(("sans-serif", size)).pos(Pos::new(align, VPos::Center)),
            at,
        )
    };
    text(
        "How many times as fast Unspool is (bars to the left are losses)",
        (10, LINE),
        19,
        HPos::Left,
    )?;
    text(
        &format!("GPU path: {device}"),
        (10, 2 * LINE + 4),
        13,
        HPos::Left,
    )?;
    let mut y = 2 * LINE;
    for group in groups {
        y += 2 * LINE;
        text(&group[0].0, (10, y), 16, HPos::Left)?;
        for (_, workload, ratio) in group {
            y += LINE;
            let end = EVEN + (ratio.log2() * DOUBLING) as i32;
            area.draw(&Rectangle::new(
                [(EVEN, y - 6), (end, y + 6)],
                if *ratio >= 1.0 { GAIN } else { LOSS }.filled(),
            ))?;
            area.draw(&PathElement::new(
                [(EVEN, y - LINE / 2), (EVEN, y + LINE / 2 + 1)],
                BLACK,
            ))?;
            text(workload, (24, y), 14, HPos::Left)?;
            text(
                &format!("{ratio:.2}x"),
                (end.max(EVEN) + 6, y),
                14,
                HPos::Left,
            )?;
        }
    }
    Ok(area.present()?)
}
