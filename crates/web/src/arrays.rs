//! Typed arrays to tensors and back.

use js_sys::{
    Array, BigInt64Array, Float32Array, Float64Array, Int8Array, Int16Array, Int32Array, Uint8Array,
};
use unspool::{DType, NamedTensors, Tensor, Weights};
use wasm_bindgen::prelude::*;

use crate::errors::{Result, invalid};

/// The package has checked that `data` is the typed array that goes with `dtype`.
fn read(dtype: &str, shape: &[usize], data: JsValue) -> unspool::Result<Tensor> {
    match dtype {
        "float32" => Tensor::new(shape, Float32Array::from(data).to_vec()),
        "float16" => read("float32", shape, data).map(|wide| wide.cast(DType::F16)),
        "float64" => Tensor::new(shape, Float64Array::from(data).to_vec()),
        "int64" => Tensor::new(shape, BigInt64Array::from(data).to_vec()),
        "int32" => Tensor::new(shape, Int32Array::from(data).to_vec()),
        "int16" => Tensor::new(shape, Int16Array::from(data).to_vec()),
        "int8" => Tensor::new(shape, Int8Array::from(data).to_vec()),
        "uint8" => Tensor::new(shape, Uint8Array::from(data).to_vec()),
        "bool" => read("uint8", shape, data).map(|bytes| bytes.cast(DType::Bool)),
        other => Err(invalid(format!("there is no element type '{other}'"))),
    }
}

fn typed_array(tensor: &Tensor) -> Result<JsValue> {
    Ok(match tensor.dtype() {
        DType::F32 => Float32Array::from(tensor.as_slice::<f32>()?).into(),
        DType::F16 => Float32Array::from(&*tensor.to_vec::<f32>()).into(),
        DType::F64 => Float64Array::from(tensor.as_slice::<f64>()?).into(),
        DType::I64 => BigInt64Array::from(tensor.as_slice::<i64>()?).into(),
        DType::I32 => Int32Array::from(&*tensor.to_vec::<i32>()).into(),
        DType::I16 => Int16Array::from(&*tensor.to_vec::<i16>()).into(),
        DType::I8 => Int8Array::from(&*tensor.to_vec::<i8>()).into(),
        DType::U8 | DType::Bool => Uint8Array::from(&*tensor.to_vec::<u8>()).into(),
        other => return Err(invalid(format!("JavaScript has no array of {other}")).into()),
    })
}

/// A `[name, dtype, shape, data]` for each tensor.
pub fn entries<'a>(tensors: impl IntoIterator<Item = (&'a str, &'a Tensor)>) -> Result<Array> {
    let entry = |(name, tensor): (&str, &Tensor)| {
        let shape = Array::from_iter(tensor.shape().iter().map(|&size| JsValue::from(size)));
        let dtype = tensor.dtype().to_string();
        let data = typed_array(tensor)?;
        Ok(Array::of4(&name.into(), &dtype.into(), &shape, &data))
    };
    tensors.into_iter().map(entry).collect()
}

/// The [`entries`] of each result.
pub fn lists_of_entries(results: &[NamedTensors]) -> Result<Array> {
    results.iter().map(|own| entries(own.iter())).collect()
}

/// Tensors that are copied now and run later, so that their source may reuse its arrays.
#[wasm_bindgen]
#[derive(Default)]
pub struct Inputs(Vec<(String, Tensor)>);

impl Inputs {
    pub fn into_named(self) -> NamedTensors {
        self.0.into_iter().collect()
    }
}

#[wasm_bindgen]
impl Inputs {
    #[wasm_bindgen(constructor)]
    pub fn new() -> Self {
        Self::default()
    }

    pub fn add(&mut self, name: String, dtype: &str, shape: &[usize], data: JsValue) -> Result<()> {
        let tensor = read(dtype, shape, data);
        let tensor = tensor.map_err(|error| error.within(format_args!("input '{name}'")))?;
        self.0.push((name, tensor));
        Ok(())
    }
}

#[wasm_bindgen]
pub fn read_safetensors(bytes: &[u8]) -> Result<Array> {
    let weights = Weights::from_safetensors(bytes)?;
    let all = weights.names().map(|name| Ok((name, weights.get(name)?)));
    entries(all.collect::<Result<NamedTensors>>()?.iter())
}
