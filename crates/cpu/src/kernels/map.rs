//! Runs an expression a strip of elements at a time. Each term has a register of one strip, so
//! values between lines never leave the nearest cache, and each line is one vectorised loop.

use smallvec::SmallVec;
use unspool_ir::internal::DTypeInternals;
use unspool_ir::{DType, Layout, Result, Storage, Stored, with_stored};
use unspool_runtime::{Fused, Launch, Scalar, Term};

use super::copy::{ELEMENT_WORK, PIECE, Reader};
use super::functions::Strip;
use super::slices::{Part, Slice};
use crate::context::Context;
use crate::memory::{View, storage_mut};

const STRIP: usize = 512;
/// The tensors of one expression. More would push its strips out of the nearest cache.
pub(crate) const MAX_TENSORS: usize = 16;

/// The same stretch of each result of an expression.
pub(super) struct Stretch<'a> {
    /// The number of its first element.
    pub first: usize,
    pub len: usize,
    parts: SmallVec<[Part<'a>; 8]>,
}

impl<'a> Stretch<'a> {
    /// All of the results.
    pub fn new(results: &'a mut [View]) -> Self {
        let len = results[0].layout.count();
        let parts = results.iter_mut().map(|view| {
            let first = view.layout.offset;
            Part::new(storage_mut(&mut view.memory), first..first + len)
        });
        Self {
            first: 0,
            len,
            parts: parts.collect(),
        }
    }

    /// Cuts it into stretches of `size`, and the rest.
    pub fn pieces(mut self, size: usize) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let len = Some(size.min(self.len)).filter(|&len| len > 0)?;
            let parts = self.parts.iter_mut().map(|part| part.front(len));
            let piece = Self {
                first: self.first,
                len,
                parts: parts.collect(),
            };
            self.first += len;
            self.len -= len;
            Some(piece)
        })
    }

    /// The one result, if it is all that there is and holds floats.
    pub fn only_floats(&mut self) -> Option<&mut [f32]> {
        match &mut self.parts[..] {
            [Part::Single(floats)] => Some(floats),
            _ => None,
        }
    }
}

/// What a strip reads where it lies.
#[derive(Default)]
struct Given<'a> {
    len: usize,
    products: &'a [f32],
    /// `None` for one that is in its register.
    loads: [Option<Slice<'a>>; MAX_TENSORS],
}

/// An expression with its operands.
pub(super) struct Evaluator<'a> {
    fused: &'a Fused,
    loads: SmallVec<[(&'a Storage, Reader); MAX_TENSORS]>,
    scalars: &'a [Scalar],
}

impl<'a> Evaluator<'a> {
    /// `arrange` puts the axes of a load in the order in which the results lie.
    pub fn new(
        fused: &'a Fused,
        loads: &'a [View],
        scalars: &'a [Scalar],
        arrange: impl Fn(&Layout) -> Layout,
    ) -> Self {
        let loads = loads
            .iter()
            .map(|view| (&*view.memory, Reader::new(arrange(&view.layout))));
        Self {
            fused,
            loads: loads.collect(),
            scalars,
        }
    }

    /// Whether it only stores the product as it is.
    pub fn is_identity(&self) -> bool {
        let expression = &self.fused.expression;
        expression.lines.is_empty() && matches!(expression.stores[..], [(Term::Product, _)])
    }

    /// The register of a term, which is that of its class among four.
    fn register(&self, term: Term, dtype: DType) -> usize {
        let first_scalar = 1 + self.loads.len();
        let number = match term {
            Term::Product => 0,
            Term::Load(index) => 1 + index,
            Term::Scalar(index) => first_scalar + index,
            Term::Line(index) => first_scalar + self.scalars.len() + index,
        };
        4 * number + dtype.storage_class() as usize
    }

    /// The register of a term, for writing. It is made on first use.
    fn target<'r>(
        &self,
        registers: &'r mut Vec<Storage>,
        term: Term,
        dtype: DType,
    ) -> &'r mut Storage {
        let register = self.register(term, dtype);
        if registers.len() <= register {
            registers.resize_with(register + 1, Storage::default);
        }
        if registers[register].is_empty() {
            registers[register] = with_stored!(dtype, T => T::storage(vec![T::default(); STRIP]));
        }
        &mut registers[register]
    }

    fn load_scalars(&self, registers: &mut Vec<Storage>, len: usize) {
        let dtypes = &self.fused.expression.scalars;
        for (index, (&scalar, &dtype)) in self.scalars.iter().zip(dtypes).enumerate() {
            let register = self.target(registers, Term::Scalar(index), dtype);
            with_stored!(dtype, T => T::elements_mut(register)[..len].fill(match scalar {
                Scalar::Integer(number) => T::from_i64(number),
                Scalar::Float(number) => T::from_f64(number),
            }));
        }
    }

    /// Finds the strip of each tensor, which is copied to its register unless it lies in one piece.
    fn load_tensors<'s>(
        &'s self,
        registers: &mut Vec<Storage>,
        strip: &Stretch,
        given: &mut Given<'s>,
    ) {
        let dtypes = &self.fused.expression.loads;

        for (index, ((source, reader), &dtype)) in self.loads.iter().zip(dtypes).enumerate() {
            let in_place = reader.stretch(strip.first, strip.len);
            if in_place.is_none() {
                let register = self.target(registers, Term::Load(index), dtype);
                with_stored!(dtype, T => {
                    let target = &mut T::elements_mut(register)[..strip.len];
                    reader.read(T::elements(source), strip.first, target);
                });
            }
            given.loads[index] =
                in_place.map(|range| Slice::new(source, dtype.storage_class(), range));
        }
    }

    /// The strip of a term that has been loaded or computed.
    #[inline]
    fn read<'r>(
        &self,
        registers: &'r [Storage],
        given: &Given<'r>,
        term: Term,
        dtype: DType,
    ) -> Slice<'r> {
        let in_place = match term {
            Term::Product => Some(Slice::Single(given.products)),
            Term::Load(index) => given.loads[index],
            Term::Scalar(_) | Term::Line(_) => None,
        };
        in_place.unwrap_or_else(|| {
            Slice::new(
                &registers[self.register(term, dtype)],
                dtype.storage_class(),
                0..given.len,
            )
        })
    }

    fn compute(
        &self,
        registers: &mut Vec<Storage>,
        given: &Given,
        mut strip: Stretch,
    ) -> Result<()> {
        let Fused {
            expression,
            origins,
        } = self.fused;
        for (index, line) in expression.lines.iter().enumerate() {
            let is_only_result = index + 1 == expression.lines.len()
                && expression.stores[..] == [(Term::Line(index), line.dtype)];
            self.target(registers, Term::Line(index), line.dtype);
            // A line reads only earlier registers.
            let (earlier, own) =
                registers.split_at_mut(self.register(Term::Line(index), line.dtype));
            let operands = std::array::from_fn(|position| {
                let position = position.min(line.operands.len() - 1);
                self.read(
                    earlier,
                    given,
                    line.operands[position],
                    line.dtype_of(position),
                )
            });
            let result = match is_only_result {
                true => strip.parts.remove(0),
                false => Part::new(&mut own[0], 0..given.len),
            };
            let outcome = Strip {
                line,
                operands,
                result,
            }
            .run();
            outcome.map_err(|error| error.within(&origins[index]))?;
        }
        for (part, &(term, dtype)) in strip.parts.into_iter().zip(&expression.stores) {
            part.copy_from(self.read(registers, given, term, dtype));
        }
        Ok(())
    }

    /// Computes a stretch of the results. `products` has the sums for it, if this ends a product.
    pub fn run(
        &self,
        registers: &mut Vec<Storage>,
        stretch: Stretch,
        products: &[f32],
    ) -> Result<()> {
        self.load_scalars(registers, stretch.len.min(STRIP));
        let mut products = products.chunks(STRIP);
        let mut given = Given::default();
        for strip in stretch.pieces(STRIP) {
            given.len = strip.len;
            given.products = products.next().unwrap_or_default();
            self.load_tensors(registers, &strip, &mut given);
            self.compute(registers, &given, strip)?;
        }
        Ok(())
    }
}

pub(super) fn run(
    context: &mut Context,
    fused: &Fused,
    launch: &mut Launch<Storage>,
) -> Result<()> {
    let evaluator = Evaluator::new(fused, &launch.loads, &launch.scalars, Layout::clone);
    let all = Stretch::new(&mut launch.results);
    let terms = launch.loads.len() + fused.expression.lines.len();
    let threads = context.threads.worth(all.len * (ELEMENT_WORK + 4 * terms));
    let piece = PIECE.min(all.len.div_ceil(threads).next_multiple_of(STRIP));
    context.share(
        threads,
        all.len.div_ceil(piece),
        all.pieces(piece),
        |stretch, scratch| evaluator.run(&mut scratch.registers, stretch, &[]),
    )
}
