//! Ctrl-C during a call. Python runs its signal handlers only when its main thread asks, so the
//! calling thread asks whenever the call polls, and cancels the call if a handler raises.

use std::cell::RefCell;
use std::sync::Mutex;

use pyo3::prelude::*;
use unspool::{Canceller, Result, SessionOptions, for_bindings};

use crate::errors::{detached, invalid};

/// What this thread is to the call that it is working on.
enum Role {
    Helper,
    Caller(Canceller),
    /// The caller, with what a signal handler raised.
    Interrupted(PyErr),
}

thread_local! {
    static ROLE: RefCell<Role> = const { RefCell::new(Role::Helper) };
}

fn poll() {
    let canceller = ROLE.with_borrow(|role| match role {
        Role::Caller(canceller) => Some(canceller.clone()),
        Role::Helper | Role::Interrupted(_) => None,
    });
    if let Some(canceller) = canceller
        && let Some(Err(raised)) = Python::try_attach(|py| py.check_signals())
    {
        ROLE.set(Role::Interrupted(raised));
        canceller.cancel();
    }
}

/// The options for what an [`Interruptible`] holds.
pub fn polling(options: SessionOptions) -> SessionOptions {
    for_bindings::with_poll(options, poll)
}

/// A session or a set of streams, which Python's threads take turns with.
pub struct Interruptible<T> {
    pub canceller: Canceller,
    runner: Mutex<T>,
}

impl<T: Send> Interruptible<T> {
    pub fn new(canceller: Canceller, runner: T) -> Self {
        Self {
            canceller,
            runner: Mutex::new(runner),
        }
    }

    /// Runs `work` without the GIL, once no other thread is in a call.
    pub fn call<R: Send>(
        &self,
        py: Python,
        work: impl FnOnce(&mut T) -> Result<R> + Send,
    ) -> PyResult<R> {
        let outer = ROLE.replace(Role::Caller(self.canceller.clone()));
        let result = detached(py, || {
            let broken = |_| invalid("an earlier call met a bug in Unspool; make a new session");
            work(&mut *self.runner.lock().map_err(broken)?)
        });
        match ROLE.replace(outer) {
            Role::Interrupted(raised) => Err(raised),
            Role::Helper | Role::Caller(_) => result,
        }
    }
}
