//! Tensors with names.

use std::ops::Index;

use unspool_ir::Tensor;

/// Named tensors in a fixed order, such as the results of a run. `outputs["name"]` panics if there is none.
#[derive(Clone, Debug, PartialEq)]
pub struct NamedTensors<T = Tensor>(Vec<(String, T)>);

impl<T> NamedTensors<T> {
    /// The tensor with this name.
    pub fn get(&self, name: &str) -> Option<&T> {
        self.iter()
            .find(|(own, _)| *own == name)
            .map(|(_, tensor)| tensor)
    }

    /// Takes out the tensor with this name.
    pub fn remove(&mut self, name: &str) -> Option<T> {
        let at = self.0.iter().position(|(own, _)| own == name)?;
        Some(self.0.remove(at).1)
    }

    /// How many tensors there are.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The names and tensors, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &T)> {
        self.0.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }
}

impl NamedTensors {
    /// The largest difference between these tensors and those of the same names in `expected`. Beyond 1 it is
    /// relative to the expected value. It is infinite for a missing tensor, another shape, or a NaN on one side only.
    pub fn largest_difference(&self, expected: &Self) -> f64 {
        let of = |(name, wanted)| match self.get(name) {
            Some(found) => difference(found, wanted),
            None => f64::INFINITY,
        };
        expected.iter().map(of).fold(0.0, f64::max)
    }
}

fn difference(found: &Tensor, wanted: &Tensor) -> f64 {
    // ONNX Runtime loses the other sizes of an empty loop output.
    if found.is_empty() && wanted.is_empty() {
        return 0.0;
    }
    let must_be_equal = !wanted.dtype().is_float();
    if found.shape() != wanted.shape()
        || must_be_equal && found.to_vec::<i64>() != wanted.to_vec::<i64>()
    {
        return f64::INFINITY;
    }
    let between = |(a, b): (f64, f64)| match (a - b).abs() / b.abs().max(1.0) {
        _ if a == b || a.is_nan() && b.is_nan() => 0.0,
        difference if difference.is_nan() => f64::INFINITY,
        difference => difference,
    };
    let pairs = found.to_vec().into_iter().zip(wanted.to_vec());
    pairs.map(between).fold(0.0, f64::max)
}

impl<T> Default for NamedTensors<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Index<&str> for NamedTensors<T> {
    type Output = T;

    #[track_caller]
    fn index(&self, name: &str) -> &T {
        match self.get(name) {
            Some(tensor) => tensor,
            None => panic!(
                "there is no tensor '{name}', only {:?}",
                Vec::from_iter(self.iter().map(|(name, _)| name))
            ),
        }
    }
}

impl<T> IntoIterator for NamedTensors<T> {
    type Item = (String, T);
    type IntoIter = std::vec::IntoIter<(String, T)>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl<'a, T> IntoIterator for &'a NamedTensors<T> {
    type Item = (&'a str, &'a T);
    type IntoIter = std::vec::IntoIter<Self::Item>;

    fn into_iter(self) -> Self::IntoIter {
        Vec::from_iter(self.iter()).into_iter()
    }
}

impl<N: Into<String>, T> FromIterator<(N, T)> for NamedTensors<T> {
    fn from_iter<I: IntoIterator<Item = (N, T)>>(tensors: I) -> Self {
        Self(
            tensors
                .into_iter()
                .map(|(name, tensor)| (name.into(), tensor))
                .collect(),
        )
    }
}
