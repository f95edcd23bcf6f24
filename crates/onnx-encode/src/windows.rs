//! Convolution and pooling.

use unspool_ir::limits::{MAX_TENSOR_BYTES, checked_len};
use unspool_ir::{DType, Pooling, Result, Tensor, ValueId, Window, bail};

use crate::messages::Setting::{Int, Ints};
use crate::messages::Settings;
use crate::writer::Writer;

fn window_settings(window: &Window) -> Settings {
    let (before, after): (Vec<_>, Vec<_>) = window.pads.iter().copied().unzip();
    let mut settings = vec![
        ("pads", Ints([before, after].concat())),
        ("strides", Ints(window.strides.clone())),
    ];
    if window.dilations.iter().any(|&gap| gap > 1) {
        settings.push(("dilations", Ints(window.dilations.clone())));
    }
    settings
}

impl Writer<'_> {
    pub fn conv(&mut self, window: &Window, groups: usize, inputs: &[&str]) -> String {
        let mut settings = window_settings(window);
        settings.extend((groups > 1).then_some(("group", Int(groups as i64))));
        self.add_with("Conv", inputs, settings)
    }

    pub fn pool(
        &mut self,
        kind: Pooling,
        kernel: &[usize],
        window: &Window,
        value: ValueId,
    ) -> Result<String> {
        let x = self.name(value);
        let mut settings = window_settings(window);
        settings.push(("kernel_shape", Ints(kernel.to_vec())));
        if kind == Pooling::Max {
            return Ok(self.add_with("MaxPool", &[&x], settings));
        } else if self.opset >= 19 || window.dilations.iter().all(|&gap| gap == 1) {
            settings.push(("count_include_pad", Int(1)));
            return Ok(self.add_with("AveragePool", &[&x], settings));
        }
        let Some(channels) = self.graph.shape(value)[1].size() else {
            bail!(
                Unsupported,
                "dilated average pooling over any number of channels needs opset 19, found {}",
                self.opset
            )
        };
        // A convolution of each channel with equal weights.
        let shape = [&[channels, 1], kernel].concat();
        let count = checked_len(DType::F64, &shape, MAX_TENSOR_BYTES)?;
        let taps: usize = kernel.iter().product();
        let weights = Tensor::new(shape, vec![1.0 / taps as f64; count])?;
        let weights = self.constant(weights.cast(self.dtype(value)));
        Ok(self.conv(window, channels, &[&x, &weights]))
    }
}
