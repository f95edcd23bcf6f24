//! The tables, in Markdown, so that the docs can hold them as they are printed.

pub fn table(title: &str, headings: &[&str]) {
    println!(
        "\n### {title}\n\n| {} |\n|---|{}",
        headings.join(" | "),
        "--:|".repeat(headings.len() - 1)
    );
}

pub fn row(name: &str, cells: impl IntoIterator<Item = String>) {
    println!(
        "| {name} | {} |",
        cells.into_iter().collect::<Vec<_>>().join(" | ")
    );
}

/// With three digits or so.
pub fn number(value: Option<f64>) -> String {
    value.map_or("-".into(), |value| {
        format!(
            "{value:.*}",
            (2.0 - value.log10().floor()).clamp(0.0, 3.0) as usize
        )
    })
}

pub fn times(ratio: Option<f64>) -> String {
    ratio.map_or("-".into(), |ratio| {
        format!("{ratio:.*}x", if ratio < 10.0 { 2 } else { 1 })
    })
}

pub fn percent(share: Option<f64>) -> String {
    share.map_or("-".into(), |share| format!("{:.0}%", 100.0 * share))
}

pub fn mebibytes(bytes: u64) -> String {
    format!("{:.1}", bytes as f64 / f64::from(1 << 20))
}

/// `None` if any is missing, or there is none.
pub fn geometric_mean(ratios: impl Iterator<Item = Option<f64>>) -> Option<f64> {
    let logs = ratios
        .map(|ratio| Some(ratio?.ln()))
        .collect::<Option<Vec<_>>>()?;
    (!logs.is_empty()).then(|| (logs.iter().sum::<f64>() / logs.len() as f64).exp())
}
