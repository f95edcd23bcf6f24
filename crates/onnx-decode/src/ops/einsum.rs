//! `Einsum`, as diagonals, sums and one product for each pair of operands.

use unspool_ir::internal::VarInternals;
use unspool_ir::{Draft, Result, Var, ensure, error};

use super::{Outputs, one};
use crate::call::Call;

/// Letters are their ASCII codes. The axes of an ellipsis count down to -1, so that they line up from the right.
type Label = i32;

struct Term<'g> {
    x: Var<'g>,
    labels: Vec<Label>,
}

fn parse(text: &str, ellipsis_axes: usize) -> Result<Vec<Label>> {
    let letters = |text: &str| {
        ensure!(
            text.bytes().all(|byte| byte.is_ascii_alphabetic()),
            Invalid,
            "'{text}' is not made of letters"
        );
        Ok(text.bytes().map(Label::from).collect::<Vec<_>>())
    };
    let Some((before, after)) = text.split_once("...") else {
        return letters(text);
    };
    Ok([
        letters(before)?,
        (-(ellipsis_axes as Label)..0).collect(),
        letters(after)?,
    ]
    .concat())
}

/// The two positions of the first label to occur again.
fn first_repeat(labels: &[Label]) -> Option<(usize, usize)> {
    labels.iter().enumerate().find_map(|(second, label)| {
        let first = labels[..second]
            .iter()
            .position(|earlier| earlier == label)?;
        Some((first, second))
    })
}

/// The output of an equation that states none: the ellipsis, and then the letters that occur once.
fn implicit_output(operands: &str) -> String {
    let alphabet = ('A'..='Z').chain('a'..='z');
    let once = alphabet.filter(|&letter| operands.matches(letter).count() == 1);
    format!("...{}", String::from_iter(once))
}

impl<'g> Term<'g> {
    fn new(text: &str, x: Var<'g>) -> Result<Self> {
        let letters = text.len().saturating_sub("...".len());
        let labels = parse(text, x.rank().saturating_sub(letters))?;
        ensure!(
            labels.len() == x.rank(),
            Invalid,
            "'{text}' does not fit a tensor of rank {}",
            x.rank()
        );
        let mut term = Self { x, labels };
        // A label that occurs twice asks for a diagonal.
        while let Some((first, second)) = first_repeat(&term.labels) {
            let square = term
                .x
                .move_axis(second, first + 1)
                .flatten(first, first + 1);
            term.x = square.slice_by(first, 0, i64::MAX, term.x.size(first) + 1);
            term.labels.remove(second);
        }
        Ok(term)
    }

    /// Sums over the axes whose labels nothing later needs.
    fn keeping(mut self, is_needed: impl Fn(&Label) -> bool) -> Self {
        self.x = (0..self.labels.len())
            .rev()
            .filter(|&axis| !is_needed(&self.labels[axis]))
            .fold(self.x, Var::sum);
        self.labels.retain(is_needed);
        self
    }

    fn axis(&self, label: &Label) -> usize {
        self.labels
            .iter()
            .position(|own| own == label)
            .unwrap_or(usize::MAX)
    }

    fn sizes(&self, labels: &[Label]) -> Vec<Var<'g>> {
        labels
            .iter()
            .map(|label| self.x.size(self.axis(label)))
            .collect()
    }

    /// Repeats an axis of size 1 as far as the `other` term has it. A product does not do so for the axis that it sums.
    fn broadcast(&mut self, label: &Label, other: &Self) {
        let draft = Draft::of(self.x);
        let axis = self.axis(label);
        let own = self.x.size(axis);
        let wanted = other.x.size(other.axis(label));
        let mut sizes = self.x.sizes();
        let is_one = own.equal(1);
        let is_settled = draft.content(is_one).is(0) || draft.content(own) == draft.content(wanted);
        if let Some(size) = sizes.get_mut(axis).filter(|_| !is_settled) {
            *size = is_one.select(wanted, own);
            self.x = self.x.expand(sizes);
        }
    }

    /// As a stack over `batch` of matrices.
    fn matrices(&self, batch: &[Label], rows: &[Label], columns: &[Label]) -> Var<'g> {
        let ordered = self.x.permute(
            [batch, rows, columns]
                .concat()
                .iter()
                .map(|label| self.axis(label)),
        );
        ordered.reshape(
            self.sizes(batch)
                .into_iter()
                .chain([rows, columns].map(|labels| self.x.size_product(self.sizes(labels)))),
        )
    }

    fn times(self, other: Self, later: &[Label]) -> Self {
        let mut a = self.keeping(|label| later.contains(label) || other.labels.contains(label));
        let mut b = other.keeping(|label| later.contains(label) || a.labels.contains(label));
        let (shared, rows): (Vec<_>, Vec<_>) =
            a.labels.iter().partition(|label| b.labels.contains(label));
        let (batch, summed): (Vec<_>, Vec<_>) =
            shared.into_iter().partition(|label| later.contains(label));
        for label in &summed {
            a.broadcast(label, &b);
            b.broadcast(label, &a);
        }
        let columns: Vec<_> = b
            .labels
            .iter()
            .copied()
            .filter(|label| !a.labels.contains(label))
            .collect();
        let product = a
            .matrices(&batch, &rows, &summed)
            .matmul(b.matrices(&batch, &summed, &columns));
        let sizes = (0..batch.len())
            .map(|axis| product.size(axis))
            .chain(a.sizes(&rows))
            .chain(b.sizes(&columns));
        Self {
            x: product.reshape(sizes),
            labels: [batch, rows, columns].concat(),
        }
    }
}

pub(super) fn einsum<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let equation = call.text("equation", "").replace(' ', "");
    let inputs = call.inputs_from(0)?;
    let (left, right) = match equation.split_once("->") {
        Some((left, right)) => (left, right.to_string()),
        None => (equation.as_str(), implicit_output(&equation)),
    };
    ensure!(
        left.split(',').count() == inputs.len(),
        Invalid,
        "'{equation}' does not fit {} inputs",
        inputs.len()
    );
    let mut terms = left
        .split(',')
        .zip(inputs)
        .map(|(text, x)| Term::new(text, x))
        .collect::<Result<Vec<_>>>()?;
    let all: Vec<_> = terms.iter().flat_map(|term| term.labels.clone()).collect();
    let ellipsis_axes = all.iter().map(|&label| -label).max().unwrap_or(0).max(0) as usize;
    let output = parse(&right, ellipsis_axes)?;
    ensure!(
        output.iter().all(|label| all.contains(label)),
        Invalid,
        "the output of '{equation}' has a letter of its own"
    );

    terms.reverse();
    let mut result = terms
        .pop()
        .ok_or_else(|| error!(Damaged, "it has no inputs"))?;
    while let Some(next) = terms.pop() {
        let later: Vec<_> = terms
            .iter()
            .flat_map(|term| &term.labels)
            .chain(&output)
            .copied()
            .collect();
        result = result.times(next, &later);
    }
    let result = result.keeping(|label| output.contains(label));
    one(result
        .x
        .permute(output.iter().map(|label| result.axis(label))))
}
