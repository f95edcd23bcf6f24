//! Building `If` and `Loop`, and their type rules.

use super::Draft;
use crate::limits::MAX_DEPTH;
use crate::{
    Block, DType, Dim, Error, ErrorKind, ListOp, Op, Result, TensorType, TupleOp, Type, ValueId,
    Var, bail, ensure, error,
};

/// Rounds in which only the sizes seen to change are given up. It bounds the work on a long chain of them.
const PRECISE_ROUNDS: usize = 3;

/// What one trip of a loop hands on.
pub struct Trip<'g> {
    /// Whether there is another trip, if the count allows it.
    pub condition: Var<'g>,
    /// The next trip's parameters.
    pub carried: Vec<Var<'g>>,
    /// This trip's row of each collected output.
    pub collected: Vec<Var<'g>>,
}

/// A finished block, and its results' types as they look from outside.
struct Closed {
    block: Block,
    types: Vec<Type>,
    /// Which results stand for no value.
    undefined: Vec<bool>,
}

type BuildBlock<'g, 'f> = Box<dyn FnOnce(&[Var<'g>]) -> Vec<Var<'g>> + 'f>;

impl Draft {
    #[track_caller]
    fn block<'g>(
        &'g self,
        params: &[Type],
        build: impl FnOnce(&[Var<'g>]) -> Vec<Var<'g>>,
    ) -> Closed {
        self.boxed_block(params, Box::new(build))
    }

    /// Not generic, since a hundred copies of it would be a thirtieth of the browser's download.
    fn boxed_block<'g>(&'g self, params: &[Type], build: BuildBlock<'g, '_>) -> Closed {
        if self.inner.borrow().blocks.len() > MAX_DEPTH {
            self.record(error!(
                Limit,
                "branches and loops nest deeper than the limit of {MAX_DEPTH}"
            ));
        }
        let mut inner = self.inner.borrow_mut();
        let (owner, first) = (inner.is_open.len(), ValueId(inner.values.len() as u32));
        let ids: Vec<_> = params
            .iter()
            .map(|ty| inner.add_value(ty.clone(), owner))
            .collect();
        // A loop's counter is never negative, which is what a size atom says.
        if let Some(Type::Tensor(counter)) = ids.first().map(|id| &mut inner.values[id.index()].ty)
        {
            counter.value = Dim::size_of(first, 0);
        }
        let params: Vec<_> = ids.iter().map(|&id| self.var(id)).collect();
        inner.is_open.push(true);
        inner.blocks.push((
            owner,
            Block {
                params: ids,
                ..Block::default()
            },
        ));
        drop(inner);

        let results = if self.has_failed() {
            vec![]
        } else {
            build(&params)
        };
        self.can_read(&results);
        let types = results
            .iter()
            .map(|&r| {
                self.ty(r)
                    .forgetting(|dim, _| dim.mentions(&|id| id >= first))
            })
            .collect();
        let undefined = results
            .iter()
            .map(|&result| self.is_undefined(result))
            .collect();
        let mut inner = self.inner.borrow_mut();
        inner.is_open[owner] = false;
        let (_, block) = inner.blocks.pop().expect("the block was opened above");
        Closed {
            block: Block {
                results: results.iter().map(|result| result.id).collect(),
                ..block
            },
            types,
            undefined,
        }
    }

    /// Whether a value is a placeholder, or the result of a branch that can only fail.
    pub fn is_undefined(&self, value: Var<'_>) -> bool {
        let is = |value| matches!(self.definition(value), Some((Op::Undefined { .. }, _)));
        is(value) || matches!(self.definition(value), Some((Op::Check(_), inputs)) if is(inputs[0]))
    }

    /// Adds an `If`. Gives no values once the draft has failed.
    #[track_caller]
    pub fn branch<'g>(
        &'g self,
        condition: Var<'g>,
        mut side: impl FnMut(bool) -> Vec<Var<'g>>,
    ) -> Vec<Var<'g>> {
        let sides = [true, false].map(|taken| self.block(&[], |_| side(taken)));
        self.add_branch(condition, sides)
    }

    /// Adds an `If` of which one side may be invalid for these shapes. That side becomes an error at run time.
    #[track_caller]
    pub fn lenient_branch<'g>(
        &'g self,
        condition: Var<'g>,
        mut side: impl FnMut(bool) -> Vec<Var<'g>>,
    ) -> Vec<Var<'g>> {
        if self.has_failed() {
            return vec![];
        }
        let sides = [true, false].map(|taken| {
            let closed = self.block(&[], |_| side(taken));
            self.inner
                .borrow_mut()
                .error
                .take_if(|error| error.kind() == ErrorKind::Invalid)
                .map_or(Ok(closed), Err)
        });
        let failing = |error: Error, like: &Closed| {
            self.block(&[], |_| {
                like.types
                    .iter()
                    .map(|ty| self.failure(ty, &error))
                    .collect()
            })
        };
        match sides {
            [Ok(yes), Ok(no)] => self.add_branch(condition, [yes, no]),
            [Ok(yes), Err(error)] => {
                let no = failing(error, &yes);
                self.add_branch(condition, [yes, no])
            }
            [Err(error), Ok(no)] => self.add_branch(condition, [failing(error, &no), no]),
            [Err(error), Err(_)] => {
                self.record(error);
                vec![]
            }
        }
    }

    /// A stand-in of type `ty` that raises `error` when it is computed.
    fn failure(&self, ty: &Type, error: &Error) -> Var<'_> {
        let tensor = |dtype, rank| {
            self.check(
                self.apply(Op::Undefined { dtype, rank }, &[]),
                self.flag(false),
                &error.to_string(),
            )
        };
        match ty {
            Type::Tensor(x) => tensor(x.dtype, x.rank()),
            Type::Unranked(dtype, ranks) => tensor(*dtype, ranks.trailing_zeros() as usize),
            Type::List(dtype, shape) => self.apply(
                Op::List(ListOp::Make(*dtype)),
                &[tensor(*dtype, shape.as_ref().map_or(0, |s| s.len()))],
            ),
            Type::Tuple(elements) => {
                let elements: Vec<_> = elements.iter().map(|ty| self.failure(ty, error)).collect();
                self.apply(Op::Tuple(TupleOp::Make), &elements)
            }
            Type::Packed(_) => self.record(error.clone()),
        }
    }

    #[track_caller]
    fn add_branch<'g>(&'g self, condition: Var<'g>, [yes, no]: [Closed; 2]) -> Vec<Var<'g>> {
        let types = || {
            self.expect_scalar(condition, DType::Bool, "condition")?;
            let (count, other) = (yes.types.len(), no.types.len());
            ensure!(
                count == other,
                Invalid,
                "one branch gives {count} values and the other {other}"
            );
            let result = |index: usize| {
                let joined = yes.types[index].join(&no.types[index])?;
                // Without its content, so that no pass replaces a result by the one side's value.
                let only = |side: &Closed| side.types[index].forgetting(|_, is_size| !is_size);
                Ok(match (yes.undefined[index], no.undefined[index]) {
                    (true, false) => only(&no),
                    (false, true) => only(&yes),
                    _ => joined,
                })
            };
            (0..count).map(result).collect()
        };
        let types = types();
        self.add_control(Op::If, &[condition], vec![yes.block, no.block], types)
    }

    #[track_caller]
    fn add_control<'g>(
        &'g self,
        op: Op,
        inputs: &[Var<'g>],
        blocks: Vec<Block>,
        types: Result<Vec<Type>>,
    ) -> Vec<Var<'g>> {
        match types {
            Ok(types) if self.can_read(inputs) => return self.add_node(op, inputs, blocks, types),
            Ok(_) => {}
            Err(error) => _ = self.record(error.within(self.origin().describe(&op))),
        }
        vec![]
    }

    fn expect_scalar(&self, value: Var<'_>, dtype: DType, role: &str) -> Result<()> {
        let ty = self.ty(value);
        ensure!(
            ty.ranks() == 1 && ty.dtype() == Some(dtype),
            Invalid,
            "expected a {dtype} scalar {role}, found {ty}"
        );
        Ok(())
    }

    /// Adds a `Loop`, and gives no values once the draft has failed. The carried values start with the initial
    /// ones' sizes, and `body` is built again while it is seen to change one.
    #[track_caller]
    pub fn repeat<'g>(
        &'g self,
        max_trips: Var<'g>,
        condition: Var<'g>,
        initial: &[Var<'g>],
        body: impl FnMut(Var<'g>, &[Var<'g>]) -> Trip<'g>,
    ) -> Vec<Var<'g>> {
        self.repeat_changing(max_trips, condition, initial, &[], body)
    }

    /// Like [`repeat`](Self::repeat), with some sizes known to change, so that `body` is never built
    /// for their first values. Each is given by a position in `initial` and an axis.
    #[track_caller]
    pub fn repeat_changing<'g>(
        &'g self,
        max_trips: Var<'g>,
        condition: Var<'g>,
        initial: &[Var<'g>],
        changing: &[(usize, usize)],
        mut body: impl FnMut(Var<'g>, &[Var<'g>]) -> Trip<'g>,
    ) -> Vec<Var<'g>> {
        let types = self.first_carried_types(initial, changing);
        self.add_loop(max_trips, condition, initial, types, &mut body)
    }

    /// The types of the `initial` values, without their contents and the sizes that will change.
    fn first_carried_types(&self, initial: &[Var<'_>], changing: &[(usize, usize)]) -> Vec<Type> {
        let start = |&value: &Var<'_>| {
            let is_placeholder = self.is_undefined(value);
            self.ty(value)
                .forgetting(|_, is_size| !is_size || is_placeholder)
        };
        let mut types: Vec<_> = initial.iter().map(start).collect();
        for &(at, axis) in changing {
            if let Type::Tensor(tensor) = &mut types[at]
                && let Some(size) = tensor.shape.get_mut(axis)
            {
                *size = Dim::Unknown;
            }
        }
        types
    }

    /// Like [`repeat`](Self::repeat), but assumes nothing about the carried sizes, so `body` is built once.
    #[track_caller]
    pub(crate) fn repeat_once<'g>(
        &'g self,
        max_trips: Var<'g>,
        condition: Var<'g>,
        initial: &[Var<'g>],
        body: impl FnOnce(Var<'g>, &[Var<'g>]) -> Trip<'g>,
    ) -> Vec<Var<'g>> {
        let types = initial
            .iter()
            .map(|&value| self.ty(value).forgetting(|_, _| true))
            .collect();
        let mut body = Some(body);
        self.add_loop(
            max_trips,
            condition,
            initial,
            types,
            &mut |trip, carried| match body.take() {
                Some(body) => body(trip, carried),
                None => {
                    let condition = self.fail(error!(
                        Invalid,
                        "a loop's state must keep its rank from trip to trip"
                    ));
                    Trip {
                        condition,
                        carried: vec![],
                        collected: vec![],
                    }
                }
            },
        )
    }

    #[track_caller]
    fn add_loop<'g>(
        &'g self,
        max_trips: Var<'g>,
        condition: Var<'g>,
        initial: &[Var<'g>],
        mut carried: Vec<Type>,
        body: &mut dyn FnMut(Var<'g>, &[Var<'g>]) -> Trip<'g>,
    ) -> Vec<Var<'g>> {
        let _here = self.here();
        let inputs = [&[max_trips, condition], initial].concat();
        let mut round = 0;
        loop {
            let counter = Type::Tensor(TensorType::scalar(DType::I64, Dim::Unknown));
            let closed = self.block(&[&[counter], &carried[..]].concat(), |params| {
                let trip = body(params[0], &params[1..]);
                if trip.carried.len() != initial.len() {
                    let (count, found) = (initial.len(), trip.carried.len());
                    self.fail(error!(
                        Invalid,
                        "the loop carries {count} values, but its body gives {found}"
                    ));
                }
                [vec![trip.condition], trip.carried, trip.collected].concat()
            });
            if self.has_failed() {
                return vec![];
            }
            let joined = carried
                .iter()
                .zip(&closed.types[1..])
                .map(|(before, after)| before.join(after));
            match joined.collect::<Result<Vec<_>>>() {
                Ok(joined) if joined != carried => {
                    round += 1;
                    carried = joined
                        .iter()
                        .map(|ty| ty.forgetting(|_, _| round > PRECISE_ROUNDS))
                        .collect();
                }
                settled => {
                    let types = settled.and_then(|carried| {
                        self.loop_types(max_trips, condition, carried, &closed)
                    });
                    return self.add_control(Op::Loop, &inputs, vec![closed.block], types);
                }
            }
        }
    }

    fn loop_types(
        &self,
        max_trips: Var,
        condition: Var,
        mut types: Vec<Type>,
        body: &Closed,
    ) -> Result<Vec<Type>> {
        let go_on = self.var(body.block.results[0]);
        self.expect_scalar(max_trips, DType::I64, "trip count")?;
        self.expect_scalar(condition, DType::Bool, "condition")?;
        self.expect_scalar(go_on, DType::Bool, "condition")?;
        let counted = self.content(condition).is(1) && self.content(go_on).is(1);
        let trips = if counted {
            self.content(max_trips).greatest(&Dim::Fixed(0))
        } else {
            Dim::Unknown
        };
        for row in &body.types[1 + types.len()..] {
            let Type::Tensor(row) = row else {
                bail!(Invalid, "only tensors can be collected, found {row}")
            };
            ensure!(
                row.rank() < crate::limits::MAX_RANK,
                Limit,
                "collecting {row} exceeds the limit on ranks"
            );
            types.push(Type::Tensor(TensorType::new(
                row.dtype,
                [trips.clone()].into_iter().chain(row.shape.clone()),
            )));
        }
        Ok(types)
    }
}
