//! Models, sessions, devices, tensors and files.
//!
//! Each function is generic wherever the released one was, so that a narrower bound fails here.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::ops::Index;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::Path;
use std::time::Duration;

use unspool::nn::Nonlinearity;
use unspool::{
    Argument, Axis, Batching, Builder, Counters, DType, Device, DeviceTensor, Element, Error,
    ErrorKind, Export, ExportOptions, KernelTime, Model, NamedTensors, OnnxRuntime, PadMode, Port,
    Result, Session, SessionOptions, Signature, StateDictOptions, Stream, StreamOptions, Streams,
    Tensor, Weights, WeightsAs, arrays, f16, wgpu,
};

fn traits<T: Clone + Debug + PartialEq + Send + Sync>() {
    implement!(Export, Session, Streams, OnnxRuntime: Debug + Send + Sync + Unpin + 'static);
    implement!(Argument, Device, DeviceTensor, Model, SessionOptions, StreamOptions:
        Clone + Debug + Send + Sync + Unpin + 'static);
    implement!(Axis, Batching, Counters, DType, Error, ErrorKind, ExportOptions, KernelTime, NamedTensors,
        Nonlinearity, PadMode, Port, Signature, StateDictOptions, Stream, Tensor, Weights, WeightsAs:
        Clone + Debug + Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + 'static);
    implement!(Batching, Counters, ExportOptions, Nonlinearity, SessionOptions, StateDictOptions,
        StreamOptions, Weights, WeightsAs: Default);
    implement!(Axis, DType, Device, Error, Export, Model, Port: Display);
    implement!(Port, StateDictOptions, Tensor: PartialEq);
    implement!(Counters, DType, ErrorKind, Nonlinearity, PadMode, Stream, WeightsAs: Copy + Eq);
    implement!(Axis, DType, Stream: Eq + Hash);
    implement!(Error: std::error::Error + Eq + From<std::io::Error>);
    implement!(Axis: From<usize> + for<'a> From<&'a str>);
    implement!(Argument: From<Tensor> + for<'a> From<&'a Tensor>);
    implement!(Argument: From<DeviceTensor> + for<'a> From<&'a DeviceTensor>);
    implement!(f16, f32, f64, u8, i8, i16, i32, i64, bool: Element);
    implement!(NamedTensors<T>: Clone + Debug + Default + PartialEq + Send + Sync);
}

fn enums_and_fields(port: Port, counters: Counters, kernel: KernelTime) {
    use DType::{Bool, F16, F32, F64, I8, I16, I32, I64, U8};
    let _ = [F16, F32, F64, U8, I8, I16, I32, I64, Bool];
    let _ = [
        ErrorKind::Invalid,
        ErrorKind::Unsupported,
        ErrorKind::Limit,
        ErrorKind::Damaged,
        ErrorKind::Io,
        ErrorKind::Device,
    ];
    let _ = [
        WeightsAs::Initializers,
        WeightsAs::ExternalData,
        WeightsAs::Inputs,
        WeightsAs::InputsWithDefaults,
    ];
    let _ = [Nonlinearity::Tanh, Nonlinearity::Relu];
    let _ = [PadMode::Edge, PadMode::Reflect, PadMode::Wrap];
    signatures! {
        Axis::Fixed => fn(usize) -> Axis;
        Axis::Named => fn(String) -> Axis;
        Axis::Any => Axis;
        unspool::axes!["time", 4] => [Axis; 2];
        Signature::Tensor => fn(DType, Vec<Axis>) -> Signature;
        Signature::Tuple => fn(Vec<Signature>) -> Signature;
        (port.name, port.dtype, port.axes, port.optional) => (String, DType, Option<Vec<Axis>>, bool);
        [counters.dispatches, counters.submits, counters.readbacks] => [u64; 3];
        [counters.uploaded_bytes, counters.downloaded_bytes, counters.peak_bytes] => [u64; 3];
        (kernel.kernel, kernel.dispatches, kernel.time) => (String, u64, Duration);
        Err::<(), u8>(0) => Result<(), u8>;
    }
}

fn tensors<T: Element, S: AsRef<[usize]>, const N: usize>() {
    signatures! {
        T::DTYPE => DType;
        Tensor::new::<T> => fn(S, Vec<T>) -> Result<Tensor>;
        Tensor::scalar::<T> => fn(T) -> Tensor;
        Tensor::zeros => fn(DType, S) -> Result<Tensor>;
        Tensor::dtype => fn(&Tensor) -> DType;
        Tensor::shape => fn(&Tensor) -> &[usize];
        Tensor::len => fn(&Tensor) -> usize;
        Tensor::is_empty => fn(&Tensor) -> bool;
        Tensor::as_slice::<T> => fn(&Tensor) -> Result<&[T]>;
        Tensor::to_vec::<T> => fn(&Tensor) -> Vec<T>;
        Tensor::cast => fn(&Tensor, DType) -> Tensor;
        Tensor::reshape => fn(&Tensor, S) -> Result<Tensor>;
        Tensor::from => fn(Vec<T>) -> Tensor;
        Tensor::from => fn([T; N]) -> Tensor;
        |values| Tensor::from(values) => fn(&[T]) -> Tensor;
        Tensor::from_iter => fn(Vec<T>) -> Tensor;
        DType::is_float => fn(DType) -> bool;
        DType::is_integer => fn(DType) -> bool;
        Axis::label => fn(&Axis) -> Option<&str>;
        Axis::size => fn(&Axis) -> Option<usize>;
    }
}

fn errors<M: Into<String>, D: Display>() {
    signatures! {
        Error::new => fn(ErrorKind, M) -> Error;
        Error::kind => fn(&Error) -> ErrorKind;
        Error::within => fn(Error, D) -> Error;
    }
}

fn named_tensors<'a, T, N: Into<String>>(named: &'a NamedTensors<T>) {
    fn pairs<'a, T: 'a>(_: impl ExactSizeIterator<Item = (&'a str, &'a T)>) {}
    pairs::<T>(named.iter());
    signatures! {
        NamedTensors::get => fn(&'a NamedTensors<T>, &str) -> Option<&'a T>;
        NamedTensors::remove => fn(&mut NamedTensors<T>, &str) -> Option<T>;
        NamedTensors::len => fn(&NamedTensors<T>) -> usize;
        NamedTensors::is_empty => fn(&NamedTensors<T>) -> bool;
        NamedTensors::default => fn() -> NamedTensors<T>;
        NamedTensors::largest_difference => fn(&NamedTensors, &NamedTensors) -> f64;
        NamedTensors::from_iter => fn(Vec<(N, T)>) -> NamedTensors<T>;
        Index::index => fn(&'a NamedTensors<T>, &'a str) -> &'a T;
        IntoIterator::into_iter => fn(NamedTensors<T>) -> std::vec::IntoIter<(String, T)>;
        named.into_iter() => std::vec::IntoIter<(&'a str, &'a T)>;
    }
}

fn files<'a, P: AsRef<Path>, N: Into<String>>(
    weights: &'a Weights,
    arrays: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
    path: P,
) {
    signatures! {
        arrays::read_npy => fn(P) -> Result<Tensor>;
        arrays::read_npz => fn(P) -> Result<NamedTensors>;
        arrays::read_onnx_tensor => fn(P) -> Result<(String, Tensor)>;
        arrays::write_npz(path, arrays) => Result<()>;
        Weights::load => fn(P) -> Result<Weights>;
        Weights::from_safetensors => fn(&[u8]) -> Result<Weights>;
        Weights::from_iter => fn(Vec<(N, Tensor)>) -> Weights;
        Weights::module => fn(&Weights, &str) -> Weights;
        Weights::get => fn(&Weights, &str) -> Result<Tensor>;
        weights.names().next() => Option<&'a str>;
    }
}

fn models<P: AsRef<Path>, B: Into<Vec<u8>>, N: Into<String>, F: for<'g> FnOnce(Builder<'g>)>() {
    signatures! {
        Model::load => fn(P) -> Result<Model>;
        Model::load_with => fn(P, &StateDictOptions) -> Result<Model>;
        Model::from_onnx => fn(B) -> Result<Model>;
        Model::from_state_dict => fn(&Weights, &StateDictOptions) -> Result<Model>;
        Model::build => fn(F) -> Result<Model>;
        Model::inputs => fn(&Model) -> &[Port];
        Model::outputs => fn(&Model) -> &[Port];
        Model::parameters => fn(&Model) -> Vec<(&str, &Tensor)>;
        Model::operators => fn(&Model) -> BTreeMap<String, usize>;
        Model::draw => fn(&Model, P) -> Result<()>;
        Model::batch => fn(&Model, Batching) -> Result<Model>;
        Batching::new => fn() -> Batching;
        Batching::ragged => fn(Batching, &str) -> Batching;
        Batching::shared => fn(Batching, &str) -> Batching;
        StateDictOptions::new => fn() -> StateDictOptions;
        StateDictOptions::prefix => fn(StateDictOptions, N) -> StateDictOptions;
        StateDictOptions::batch_first => fn(StateDictOptions, bool) -> StateDictOptions;
        StateDictOptions::nonlinearity => fn(StateDictOptions, Nonlinearity) -> StateDictOptions;
    }
}

fn exports<P: AsRef<Path>, A: IntoIterator<Item = i64>>() {
    type Options = ExportOptions;
    signatures! {
        Model::export => fn(&Model, P, &Options) -> Result<()>;
        Model::to_onnx => fn(&Model, &Options) -> Result<Export>;
        Export::warnings => fn(&Export) -> &[String];
        Export::to_bytes => fn(&Export) -> Result<Vec<u8>>;
        Export::save => fn(&Export, P) -> Result<()>;
        Options::new => fn() -> Options;
        Options::opset => fn(Options, i64) -> Options;
        Options::rename_input => fn(Options, &str, &str) -> Options;
        Options::rename_output => fn(Options, &str, &str) -> Options;
        Options::rename_parameter => fn(Options, &str, &str) -> Options;
        Options::dynamic_axis => fn(Options, &str, i64, &str) -> Options;
        Options::dynamic_axes => fn(Options, &str, A) -> Options;
        Options::dim => fn(Options, &str, usize) -> Options;
        Options::weights => fn(Options, WeightsAs) -> Options;
        Options::source_lines => fn(Options, bool) -> Options;
        Options::fold_constants => fn(Options, bool) -> Options;
        Options::lengths => fn(Options, bool) -> Options;
        Options::initial_state => fn(Options, bool) -> Options;
        OnnxRuntime::find => fn() -> Result<()>;
        OnnxRuntime::new => fn(&Export) -> Result<OnnxRuntime>;
        OnnxRuntime::load => fn(P) -> Result<OnnxRuntime>;
    }
}

fn devices() {
    signatures! {
        Device::auto => fn() -> Result<Device>;
        Device::gpu => fn() -> Result<Device>;
        Device::cpu => fn() -> Device;
        Device::reference => fn() -> Device;
        Device::from_wgpu => fn(wgpu::Device, wgpu::Queue) -> Device;
        Device::adapters => fn() -> Vec<String>;
        Device::is_gpu => fn(&Device) -> bool;
        DeviceTensor::dtype => fn(&DeviceTensor) -> DType;
        DeviceTensor::shape => fn(&DeviceTensor) -> &[usize];
        DeviceTensor::to_host => fn(&DeviceTensor) -> Result<Tensor>;
    }
}

fn sessions<I, N, A, F>()
where
    I: IntoIterator<Item = (N, A)>,
    N: AsRef<str>,
    A: Into<Argument>,
    F: Fn(u64) + Send + Sync + 'static,
{
    signatures! {
        SessionOptions::new => fn() -> SessionOptions;
        SessionOptions::max_trips => fn(SessionOptions, u64) -> SessionOptions;
        SessionOptions::half_weights => fn(SessionOptions, bool) -> SessionOptions;
        SessionOptions::on_progress => fn(SessionOptions, F) -> SessionOptions;
        Session::new => fn(&Model, &Device) -> Result<Session>;
        Session::with_options => fn(&Model, &Device, &SessionOptions) -> Result<Session>;
        Session::run => fn(&mut Session, I) -> Result<NamedTensors>;
        Session::run_on_device => fn(&mut Session, I) -> Result<NamedTensors<DeviceTensor>>;
        Session::run_sequences => fn(&mut Session, &[Tensor]) -> Result<Vec<NamedTensors>>;
        Session::profile => fn(&mut Session, I) -> Result<Vec<KernelTime>>;
        Session::counters => fn(&Session) -> Counters;
    }
}

fn examples_and_streams<I, N, T, Examples, Chunks, BatchAxis>()
where
    I: IntoIterator<Item = (N, T)>,
    N: AsRef<str>,
    T: Borrow<Tensor>,
    Examples: IntoIterator<Item = I>,
    Chunks: IntoIterator<Item = (Stream, I)>,
    BatchAxis: Into<Option<usize>>,
{
    signatures! {
        OnnxRuntime::run => fn(&mut OnnxRuntime, I) -> Result<NamedTensors>;
        Session::run_examples::<N, T> => fn(&mut Session, Examples, &[(&str, Tensor)]) -> Result<Vec<NamedTensors>>;
        StreamOptions::new => fn() -> StreamOptions;
        StreamOptions::state => fn(StreamOptions, &str, &str, BatchAxis) -> StreamOptions;
        StreamOptions::shared => fn(StreamOptions, &str, Tensor) -> StreamOptions;
        StreamOptions::session => fn(StreamOptions, SessionOptions) -> StreamOptions;
        Streams::new => fn(&Model, &Device, &StreamOptions) -> Result<Streams>;
        Streams::inputs => fn(&Streams) -> &[Port];
        Streams::outputs => fn(&Streams) -> &[Port];
        Streams::open => fn(&mut Streams) -> Result<Stream>;
        Streams::reset => fn(&mut Streams, Stream) -> Result<()>;
        Streams::close => fn(&mut Streams, Stream) -> Result<()>;
        Streams::save => fn(&mut Streams, Stream) -> Result<NamedTensors>;
        Streams::restore => fn(&mut Streams, Stream, &NamedTensors) -> Result<()>;
        Streams::advance::<N, T> => fn(&mut Streams, Chunks, &[&str]) -> Result<Vec<NamedTensors>>;
        Streams::counters => fn(&Streams) -> Counters;
    }
}

/// Those that the docs hide. Types that `unspool` gave no name are used as a caller could use them.
fn hidden_methods(device: &Device, dtype: DType) {
    signatures! {
        Device::gpu_with(Default::default()) => Result<Device>;
        Device::tunings => fn(&Device) -> Vec<(String, Device)>;
        device.kernels().len() => usize;
        dtype.class().bytes() => usize;
        DType::bytes => fn(DType) -> usize;
        DType::integer_range => fn(DType) -> (i64, i64);
        DType::wrap => fn(DType, i64) -> i64;
        Tensor::as_integer => fn(&Tensor) -> Option<i64>;
        Tensor::storage_id => fn(&Tensor) -> usize;
        Tensor::bytes => fn(&Tensor) -> u64;
        Tensor::from_le_bytes => fn(DType, &[usize], &[u8]) -> Result<Tensor>;
        Tensor::to_le_bytes => fn(&Tensor) -> Vec<u8>;
    }
}
