//! A back end for the tests that behaves as a GPU does: every read waits, and a kernel's failure shows
//! only then. It computes with the oracle, and counts what it is asked to do.

use std::sync::{Arc, Mutex};

use unspool_ir::{DType, Layout, Op, Result, Stored, Tensor, with_stored};
use unspool_oracle::evaluate;

use crate::{
    Backend, Download, Fault, Function, Fused, KernelSpec, Launch, Request, Scalar, Target, Term,
    Value, View,
};

type Memory = Mutex<Tensor>;

#[derive(Default)]
pub struct Remote {
    pub reads: usize,
    pub copied_elements: usize,
    kernels: usize,
    fault: Option<Fault>,
}

fn view_of(tensor: Tensor) -> View<Memory> {
    let (layout, dtype) = (Layout::dense(tensor.shape()), tensor.dtype());
    View {
        memory: Arc::new(Mutex::new(tensor)),
        layout,
        dtype,
    }
}

fn read(view: &View<Memory>) -> Tensor {
    view.layout.read(&view.memory.lock().unwrap())
}

fn write(tensor: &Tensor, view: &View<Memory>) {
    let from = Layout::dense(tensor.shape()).broadcast(view.shape());
    let target = &mut view.memory.lock().unwrap();
    with_stored!(view.dtype, T => from.copy(T::view(tensor), &view.layout, T::view_mut(target)));
}

fn map(fused: &Fused, launch: &Launch<Memory>, product: Option<Tensor>) -> Result<()> {
    let mut lines = Vec::<Tensor>::new();
    let value = |term: Term, lines: &[Tensor]| match term {
        Term::Product => product.clone().unwrap(),
        Term::Load(index) => read(&launch.loads[index]),
        Term::Scalar(index) => match launch.scalars[index] {
            Scalar::Integer(number) => Tensor::scalar(number),
            Scalar::Float(number) => Tensor::scalar(number),
        }
        .cast(fused.expression.scalars[index]),
        Term::Line(index) => lines[index].clone(),
    };
    for (line, origin) in fused.expression.lines.iter().zip(&*fused.origins) {
        assert_eq!(Function::of(&origin.op), Some(line.function));
        let operands: Vec<_> = line
            .operands
            .iter()
            .map(|&term| value(term, &lines))
            .collect();
        lines.extend(evaluate(&origin.op, &Vec::from_iter(&operands))?);
    }
    for (&(term, _), result) in fused.expression.stores.iter().zip(&launch.results) {
        write(&value(term, &lines), result);
    }
    Ok(())
}

fn compute(spec: &KernelSpec, launch: &mut Launch<Memory>) -> Result<()> {
    let tensor = |operand: &Value<Memory>| match operand {
        Value::Host(tensor) => tensor.clone(),
        Value::Device(view) => read(view),
    };
    let operands: Vec<_> = launch.operands.iter().map(tensor).collect();
    let mut operands = Vec::from_iter(&operands);
    match spec {
        KernelSpec::Map(fused) => map(fused, launch, None),
        KernelSpec::Product(operator, fused) => {
            map(fused, launch, evaluate(operator.op(), &operands)?.pop())
        }
        KernelSpec::Operator(operator) if matches!(operator.op(), Op::Scatter(..)) => {
            let before = read(&launch.results[0]);
            operands.insert(0, &before);
            write(&evaluate(operator.op(), &operands)?[0], &launch.results[0]);
            Ok(())
        }
        KernelSpec::Operator(operator) => {
            launch
                .results
                .extend(evaluate(operator.op(), &operands)?.into_iter().map(view_of));
            Ok(())
        }
    }
}

impl Backend for Remote {
    type Memory = Memory;
    type Kernel = ();
    type Ticket = Download;

    fn target(&self) -> Target {
        Target {
            shares_memory: false,
            max_tensors: 8,
            max_epilogue_tensors: 4,
            takes_epilogue: |_| true,
            packs: |_, _| false,
        }
    }

    fn prepare(&self, _: &KernelSpec) {}

    fn allocate(&mut self, dtype: DType, shape: &[usize]) -> Result<View<Memory>> {
        Tensor::zeros(dtype, shape).map(view_of)
    }

    fn live_bytes(&self) -> u64 {
        0
    }

    fn upload(&mut self, tensor: &Tensor) -> Result<View<Memory>> {
        Ok(view_of(tensor.clone()))
    }

    fn constant(&mut self, tensor: &Tensor) -> Result<View<Memory>> {
        self.upload(tensor)
    }

    fn copy(&mut self, from: &View<Memory>, to: &mut View<Memory>) -> Result<()> {
        self.copied_elements += to.layout.count();
        write(&read(from), to);
        Ok(())
    }

    fn issue(&mut self, spec: &KernelSpec, (): &(), launch: &mut Launch<Memory>) -> Result<()> {
        if let Err(error) = compute(spec, launch) {
            self.fault.get_or_insert(Fault {
                number: self.kernels,
                error,
            });
        }
        self.kernels += 1;
        Ok(())
    }

    fn next_fault(&self) -> usize {
        self.kernels
    }

    fn request(&mut self, views: &[View<Memory>]) -> Result<Request<Download>> {
        self.reads += 1;
        Ok(Request::Pending(Download {
            tensors: views.iter().map(read).collect(),
            fault: self.fault.take(),
        }))
    }

    async fn wait(&mut self, ticket: Download) -> Result<Download> {
        Ok(ticket)
    }
}
