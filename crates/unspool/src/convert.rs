//! Giving a user's tensor another element type, where that changes no value but by rounding a float.

use unspool_ir::{DType, Result, Stored, Tensor, bail, ensure, try_cast, with_stored};

/// `what` names the tensor in an error, as in "input 'x'".
pub(crate) fn faithfully(
    tensor: &Tensor,
    wanted: DType,
    what: impl std::fmt::Display,
) -> Result<Tensor> {
    let found = tensor.dtype();
    if found == wanted {
        return Ok(tensor.clone());
    }
    // Integers count or index, so booleans for them are a mask in the wrong place.
    let is_other_kind =
        found.is_float() && !wanted.is_float() || found == DType::Bool && wanted.is_integer();
    // NumPy makes an empty list float64.
    ensure!(
        !is_other_kind || tensor.is_empty(),
        Invalid,
        "expected {what} to be {wanted}, found {found}"
    );
    let converted = try_cast(tensor, wanted).map_err(|error| error.within(&what))?;
    let changed = with_stored!(found, S => with_stored!(wanted, T => {
        let mut pairs = S::view(tensor).iter().zip(T::view(&converted));
        let changed = pairs.find(|&(&before, &after)| !is_kept(found, before, wanted, after));
        changed.map(|(before, _)| format!("{before:?}"))
    }));
    if let Some(value) = changed {
        bail!(
            Invalid,
            "{what} holds {value}, which does not fit in {wanted}"
        );
    }
    Ok(converted)
}

fn is_kept(found: DType, before: impl Stored, wanted: DType, after: impl Stored) -> bool {
    match (found.is_float(), wanted.is_float()) {
        (true, _) => after.convert::<f64>().is_finite() || !before.convert::<f64>().is_finite(),
        // In 128 bits, since `i64::MAX` rounds up to a float that would saturate back to it.
        (false, true) => after.convert::<f64>() as i128 == i128::from(before.convert::<i64>()),
        (false, false) => after.convert::<i64>() == before.convert::<i64>(),
    }
}
