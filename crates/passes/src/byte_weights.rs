//! Keeps quantised weights at one byte each while a model runs.

use std::collections::hash_map::{Entry, HashMap};

use unspool_ir::internal::TensorInternals;
use unspool_ir::{
    Binary, DType, Draft, Graph, Narrow, Node, Op, Pass, Result, Rewriter, Tensor, Var, rewrite,
};

use crate::remove_dead;

const BYTES_PER_WORD: usize = 8;

/// Looks quantised tables up as words of eight bytes, and multiplies quantised operands as whole
/// numbers. The graph's constants must have been folded. The result is for running only.
pub fn use_narrow_weights(graph: Graph) -> Result<Graph> {
    if graph
        .constants()
        .all(|(_, constant)| Narrow::of(&constant.tensor).is_none())
    {
        return Ok(graph);
    }
    remove_dead(&rewrite(&graph, &mut NarrowWeights::default())?)
}

#[derive(Default)]
struct NarrowWeights {
    /// Each table as words, by its address and its number of rows.
    words: HashMap<(usize, usize), Tensor>,
}

fn constant(value: Var) -> Option<Tensor> {
    Some(Draft::of(value).as_constant(value)?.tensor)
}

/// Word `w` of a row holds its columns `w`, `w + width` and so on, so that each byte of the words is
/// a stretch of the row.
fn as_words(codes: &[u8], rows: usize) -> Result<Tensor> {
    let columns = codes.len() / rows;
    let width = columns.div_ceil(BYTES_PER_WORD);
    let words = codes.chunks(columns).flat_map(|row| {
        let bytes = |word: usize| {
            std::array::from_fn(|byte| row.get(byte * width + word).copied().unwrap_or(0))
        };
        (0..width).map(move |word| i64::from_le_bytes(bytes(word)))
    });
    Tensor::new([rows, width], words.collect())
}

impl NarrowWeights {
    fn look_up<'g>(&mut self, table: Var<'g>, indices: Var<'g>) -> Option<Var<'g>> {
        let g = table.builder();
        let tensor = constant(table)?;
        let narrow = Narrow::of(&tensor)?;
        let zero_point = narrow.zero_points().only()?;
        let scale = narrow.scales().only()?;
        let &[rows, columns] = tensor.shape() else {
            return None;
        };
        let words = match self.words.entry((tensor.storage_address(), rows)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(as_words(narrow.codes(), rows).ok()?),
        };
        let picked = g.tensor(words.clone()).gather(0, indices).unsqueeze(-2);
        let places = g.range(BYTES_PER_WORD).unsqueeze(1);
        let codes = Draft::of(table).apply(Op::Binary(Binary::Byte), &[picked, places]);
        let centred = codes - zero_point as i64;
        let values = match tensor.dtype() {
            DType::F32 => centred.cast(DType::F32) * scale,
            integer => centred.cast(integer),
        };
        Some(values.flatten(-2, -1).slice(-1, 0, columns))
    }
}

/// A dequantised operand is whole numbers times a scale. With the scale in the weights, a back end
/// that multiplies integers has nothing to round.
fn with_scale_in_weights<'g>(operands: &[Var<'g>]) -> Option<Vec<Var<'g>>> {
    let draft = Draft::of(operands[0]);
    let (Op::Binary(Binary::Mul), factors) = draft.definition(operands[0])? else {
        return None;
    };
    let scale = constant(factors[1]).filter(|scale| scale.shape().is_empty())?;
    let weights = Narrow::rescaled(&constant(operands[1])?, scale.to_vec()[0])?;
    Some([&[factors[0], draft.constant(weights)], &operands[2..]].concat())
}

impl Pass for NarrowWeights {
    fn node<'g>(
        &mut self,
        rewriter: &Rewriter<'g>,
        node: &'g Node,
        inputs: &[Var<'g>],
    ) -> Vec<Var<'g>> {
        if node.op == Op::Gather(0)
            && let Some(rows) = self.look_up(inputs[0], inputs[1])
        {
            return vec![rows];
        }
        let is_product = matches!(node.op, Op::MatMul { .. } | Op::Conv { .. });
        let rescaled = is_product.then(|| with_scale_in_weights(inputs)).flatten();
        rewriter.copy(self, node, rescaled.as_deref().unwrap_or(inputs))
    }
}
