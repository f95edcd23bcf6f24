//! The one error type of all Unspool crates.

use std::fmt;

/// The result of anything in Unspool that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, broadly. The details are in the [`Error`]'s message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A type, shape, value or option does not fit where it is used.
    Invalid,
    /// The request is meaningful, but Unspool cannot do it.
    Unsupported,
    /// One of the stated limits was passed.
    Limit,
    /// A file is not what it should be.
    Damaged,
    /// A file could not be read or written.
    Io,
    /// There is no GPU, or it failed.
    Device,
    /// The call was cancelled.
    Cancelled,
}

/// An error whose message names the file, node or input, what was expected and what was found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl Error {
    /// An error of the given kind.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
        }
    }

    /// What went wrong, broadly.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Puts the place where the error arose before its message.
    #[must_use]
    pub fn within(self, place: impl fmt::Display) -> Self {
        Self {
            kind: self.kind,
            message: format!("{place}: {}", self.message),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::new(ErrorKind::Io, error.to_string())
    }
}

/// Makes an [`Error`] from the name of an [`ErrorKind`] and a format string.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($format:tt)*) => { $crate::Error::new($crate::ErrorKind::$kind, format!($($format)*)) };
}

/// Returns an [`error!`].
#[macro_export]
macro_rules! bail {
    ($($error:tt)*) => { return Err($crate::error!($($error)*)) };
}

/// Returns an [`error!`] unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($error:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            $crate::bail!($($error)*);
        }
    };
}
