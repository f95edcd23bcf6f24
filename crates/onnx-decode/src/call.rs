//! One ONNX node being imported: its operands, in the forms that the operators want them.

use unspool_ir::internal::{BuilderInternals, TensorInternals};
use unspool_ir::{Builder, DType, Dim, Draft, Result, Var, bail, ensure, error};
use unspool_onnx_proto::NodeProto;

use crate::importer::Importer;

/// The longest list of sizes, axes or pieces that an operand may be.
const MAX_LIST: usize = 10_000;

pub(crate) struct Call<'a, 'g> {
    pub importer: &'a Importer<'g>,
    pub draft: &'g Draft,
    pub g: Builder<'g>,
    pub opset: i64,
    pub node: &'g NodeProto,
    inputs: Vec<Option<Var<'g>>>,
}

impl<'a, 'g> Call<'a, 'g> {
    pub fn new(
        importer: &'a Importer<'g>,
        node: &'g NodeProto,
        inputs: Vec<Option<Var<'g>>>,
    ) -> Self {
        Self {
            importer,
            draft: importer.draft,
            g: Builder::for_draft(importer.draft),
            opset: importer.source.opset,
            node,
            inputs,
        }
    }

    /// The same node on other operands, for an operator that is another one with something around it.
    pub fn with_inputs(&self, inputs: impl IntoIterator<Item = Option<Var<'g>>>) -> Self {
        Self::new(self.importer, self.node, inputs.into_iter().collect())
    }

    pub fn optional(&self, index: usize) -> Option<Var<'g>> {
        self.inputs.get(index).copied().flatten()
    }

    pub fn input(&self, index: usize) -> Result<Var<'g>> {
        self.optional(index)
            .ok_or_else(|| error!(Damaged, "input {index} is missing"))
    }

    /// An input that must be a tensor of at least this rank.
    pub fn ranked(&self, index: usize, rank: usize) -> Result<Var<'g>> {
        let x = self.input(index)?;
        ensure!(
            x.rank() >= rank,
            Invalid,
            "expected input {index} to have {rank} axes or more, found {}",
            self.draft.ty(x)
        );
        Ok(x)
    }

    /// An input that must be a tensor of exactly this rank.
    pub fn of_rank(&self, index: usize, rank: usize) -> Result<Var<'g>> {
        let x = self.input(index)?;
        ensure!(
            x.rank() == rank,
            Invalid,
            "expected input {index} to have {rank} axes, found {}",
            self.draft.ty(x)
        );
        Ok(x)
    }

    pub fn optional_of_rank(&self, index: usize, rank: usize) -> Result<Option<Var<'g>>> {
        self.optional(index)
            .map(|_| self.of_rank(index, rank))
            .transpose()
    }

    /// The one element of an optional input.
    pub fn optional_scalar(&self, index: usize) -> Result<Option<Var<'g>>> {
        self.optional(index).map(|x| self.scalar(x)).transpose()
    }

    /// The one element of an input, as int64.
    pub fn index(&self, index: usize) -> Result<Var<'g>> {
        self.scalar(self.input(index)?.cast(DType::I64))
    }

    pub fn optional_index(&self, index: usize) -> Result<Option<Var<'g>>> {
        self.optional(index).map(|_| self.index(index)).transpose()
    }

    pub fn inputs_from(&self, first: usize) -> Result<Vec<Var<'g>>> {
        (first..self.inputs.len())
            .map(|index| self.input(index))
            .collect()
    }

    pub fn wants(&self, output: usize) -> bool {
        self.node
            .output
            .get(output)
            .is_some_and(|name| !name.is_empty())
    }

    /// An attribute that is one of `rank` axes.
    pub fn axis(&self, name: &str, default: i64, rank: usize) -> Result<usize> {
        resolve_axis(self.int(name, default), rank)
    }

    /// The one element of a tensor.
    pub fn scalar(&self, x: Var<'g>) -> Result<Var<'g>> {
        let count = Dim::product(&self.draft.shape(x));
        ensure!(
            !count.differs(&Dim::Fixed(1)),
            Invalid,
            "expected one element, found {}",
            self.draft.ty(x)
        );
        Ok(if count.is(1) {
            self.importer.elements.get(x, 0)
        } else {
            x.reshape([0; 0])
        })
    }

    /// The elements of an integer vector, as int64 scalars.
    pub fn scalars(&self, vector: Var<'g>) -> Result<Vec<Var<'g>>> {
        let ty = self.draft.ty(vector);
        ensure!(
            vector.dtype().is_integer() && vector.rank() <= 1,
            Invalid,
            "expected a list of integers, found {ty}"
        );
        let Some(count) = Dim::product(&self.draft.shape(vector)).size() else {
            bail!(
                Unsupported,
                "the length of a list of sizes or axes must be known, found {ty}"
            )
        };
        ensure!(
            count <= MAX_LIST,
            Limit,
            "a list of {count} sizes or axes exceeds the limit of {MAX_LIST}"
        );
        let vector = vector.cast(DType::I64);
        Ok((0..count)
            .map(|position| self.importer.elements.get(vector, position))
            .collect())
    }

    /// A list of integers that older opsets give as an attribute and newer ones as an input.
    pub fn list(&self, attribute: &str, input: usize) -> Result<Option<Vec<Var<'g>>>> {
        if let Some(numbers) = self.ints(attribute) {
            return Ok(Some(self.constants(numbers)));
        }
        self.optional(input)
            .map(|vector| self.scalars(vector))
            .transpose()
    }

    /// Each number as an int64 scalar.
    pub fn constants(&self, numbers: &[i64]) -> Vec<Var<'g>> {
        numbers
            .iter()
            .map(|&number| self.draft.int(number))
            .collect()
    }

    /// The axes from 0 up to `count`, as scalars.
    pub fn first_axes(&self, count: usize) -> Vec<Var<'g>> {
        (0..count as i64).map(|axis| self.draft.int(axis)).collect()
    }

    /// The number that a scalar is, whatever the inputs' sizes are.
    pub fn number(&self, scalar: Var<'g>) -> Option<i64> {
        self.draft.as_constant(scalar)?.tensor.single_integer()
    }

    /// The same for a scalar of any type.
    pub fn real(&self, scalar: Var<'g>) -> Option<f64> {
        let tensor = self.draft.as_constant(scalar)?.tensor;
        (tensor.len() == 1).then(|| tensor.to_vec::<f64>()[0])
    }

    /// Whether a tensor is known to have exactly this many elements.
    pub fn has_elements(&self, x: Var<'g>, count: i64) -> bool {
        Dim::product(&self.draft.shape(x)).is(count)
    }

    /// Gives `x`, or fails unless the scalar `holds` is true: at once, if that is known now.
    pub fn require(&self, x: Var<'g>, holds: Var<'g>, message: &str) -> Var<'g> {
        if self.draft.content(holds).is(0) {
            return self.draft.fail(error!(Invalid, "{message}"));
        }
        self.draft.check(x, holds, message)
    }

    /// For each of `rank` axes, its entry in `values` if `axes` lists it. With axes that only the run knows, every
    /// axis gets a value, which is `default` where they do not list it.
    pub fn by_axis(
        &self,
        axes: &[Var<'g>],
        rank: usize,
        values: &[Var<'g>],
        default: Var<'g>,
    ) -> Result<Vec<Option<Var<'g>>>> {
        ensure!(
            axes.len() == values.len(),
            Invalid,
            "expected {} values, one for each axis, found {}",
            axes.len(),
            values.len()
        );
        ensure!(
            axes.len() <= rank,
            Invalid,
            "expected at most {rank} axes, found {}",
            axes.len()
        );
        let mut chosen = vec![None; rank];
        for (&axis, &value) in axes.iter().zip(values) {
            if let Some(number) = self.draft.content(axis).fixed() {
                let earlier = chosen[resolve_axis(number, rank)?].replace(value);
                ensure!(earlier.is_none(), Invalid, "axis {number} is listed twice");
                continue;
            }
            let axis = self.g.range(rank).gather(0, axis);
            for (index, slot) in chosen.iter_mut().enumerate() {
                *slot = Some(axis.equal(index).select(value, slot.unwrap_or(default)));
            }
        }
        Ok(chosen)
    }

    /// For each of `rank` axes, whether `axes` lists it.
    pub fn listed(&self, axes: &[Var<'g>], rank: usize) -> Result<Vec<Var<'g>>> {
        let (yes, no) = (self.draft.flag(true), self.draft.flag(false));
        Ok(self
            .by_axis(axes, rank, &vec![yes; axes.len()], no)?
            .into_iter()
            .map(|flag| flag.unwrap_or(no))
            .collect())
    }

    /// `change(x)` if `flag` is true, else `x`.
    pub fn when(
        &self,
        flag: Var<'g>,
        x: Var<'g>,
        change: impl FnOnce(Var<'g>) -> Var<'g>,
    ) -> Var<'g> {
        match self.number(flag) {
            Some(0) => x,
            Some(_) => change(x),
            None => {
                let mut change = Some(change);
                let side = |taken| vec![change.take_if(|_| taken).map_or(x, |change| change(x))];
                self.draft.branch(flag, side).first().copied().unwrap_or(x)
            }
        }
    }
}

pub(crate) fn resolve_axes(axes: &[i64], rank: usize) -> Result<Vec<usize>> {
    axes.iter().map(|&axis| resolve_axis(axis, rank)).collect()
}

pub(crate) fn resolve_axis(axis: i64, rank: usize) -> Result<usize> {
    unspool_ir::resolve_index(axis, rank)
        .map_err(|_| error!(Invalid, "axis {axis} is out of range for {rank} axes"))
}
