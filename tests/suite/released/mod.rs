//! What users of version 0.1.0 rely on. A change that needs an edit here breaks them.
//!
//! `library` and `builder` name all that the `unspool` crate exported, with its signatures, so they
//! are checked by being compiled. The command's flags are tested beside the command.

/// Holds each function to the type beside it.
macro_rules! signatures {
    ($($function:expr => $type:ty;)*) => { $(let _: $type = $function;)* };
}

/// Holds each type to all the traits.
macro_rules! implement {
    ($($type:ty),*: $($traits:tt)*) => {{
        fn check<T: $($traits)*>() {}
        $(check::<$type>();)*
    }};
}

#[expect(dead_code, reason = "compiling it is the check")]
#[allow(clippy::type_complexity, reason = "signatures are written out")]
mod builder;
mod files;
#[expect(dead_code, reason = "compiling it is the check")]
#[allow(clippy::type_complexity, reason = "signatures are written out")]
mod library;
