//! Where each sequence lies in the operands of a recurrent layer or a scan.

use unspool_ir::{Result, Stored, Tensor, bail, ensure};

/// Checked lengths, and where each sequence starts.
#[derive(Clone)]
pub struct Sequences {
    /// Of each sequence.
    pub lengths: Vec<usize>,
    /// Each sequence's first step on the time axis, if they are joined along it.
    starts: Option<Vec<usize>>,
}

impl Sequences {
    /// Checks lengths against the sizes of the time and batch axes. Without lengths, every
    /// sequence fills the time axis.
    pub fn new(lengths: Option<&Tensor>, [time, batch]: [usize; 2], joined: bool) -> Result<Self> {
        let Some(lengths) = lengths.map(i64::view) else {
            return Ok(Self {
                lengths: vec![time; batch],
                starts: None,
            });
        };
        if let Some(at) = lengths
            .iter()
            .position(|length| !(0..=time as i64).contains(length))
        {
            let found = lengths[at];
            bail!(
                Invalid,
                "expected lengths from 0 to {time} (the time axis), found lengths[{at}] = {found}"
            );
        }
        let lengths: Vec<_> = lengths.iter().map(|&length| length as usize).collect();
        if !joined {
            return Ok(Self {
                lengths,
                starts: None,
            });
        }
        let mut total = 0;
        let mut starts = Vec::with_capacity(lengths.len());
        for length in &lengths {
            starts.push(total);
            total += length;
        }
        ensure!(
            total == time,
            Invalid,
            "expected lengths that add up to {time}, found {total}"
        );
        Ok(Self {
            lengths,
            starts: Some(starts),
        })
    }

    /// The indices of a step of a sequence on the time axis and the batch axis.
    #[inline]
    pub fn place(&self, sequence: usize, step: usize) -> [usize; 2] {
        match &self.starts {
            Some(starts) => [starts[sequence] + step, 0],
            None => [step, sequence],
        }
    }
}
