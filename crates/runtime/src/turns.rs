//! Calls are written once, as futures. An async caller's other tasks get a turn now and then, and a
//! blocking caller runs the same future without any.

use std::cell::Cell;
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use unspool_ir::{Result, bail};
use web_time::Instant;

/// How long a call keeps its thread before it gives way, which is less than a frame.
const TURN: Duration = Duration::from_millis(10);

thread_local! {
    static IS_BLOCKING: Cell<bool> = const { Cell::new(false) };
    static TURN_BEGAN: Cell<Instant> = Cell::new(Instant::now());
}

/// Puts back what [`IS_BLOCKING`] was, after a panic too.
struct Restore(bool);

impl Drop for Restore {
    fn drop(&mut self) {
        IS_BLOCKING.set(self.0);
    }
}

/// Runs a call to its end on this thread. In a browser, one that has to wait is an error.
pub fn block_on<T>(call: impl Future<Output = Result<T>>) -> Result<T> {
    let _restore = Restore(IS_BLOCKING.replace(true));
    let mut call = pin!(call);
    match call.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(result) => result,
        Poll::Pending if cfg!(target_family = "wasm") => bail!(
            Unsupported,
            "a browser cannot block until the GPU answers, so only this call's async form works"
        ),
        Poll::Pending => pollster::block_on(call),
    }
}

/// Whether the call in progress may keep its thread for as long as it likes.
pub fn is_blocking() -> bool {
    IS_BLOCKING.get()
}

/// Lets the thread's other tasks run, if this call is async and has had its turn.
pub async fn give_way() {
    if !is_blocking() && TURN_BEGAN.get().elapsed() >= TURN {
        other_tasks().await;
        TURN_BEGAN.set(Instant::now());
    }
}

#[cfg(not(target_family = "wasm"))]
async fn other_tasks() {
    let mut has_paused = false;
    std::future::poll_fn(|context| {
        if std::mem::replace(&mut has_paused, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await
}

/// A promise alone would let no event in, and a timer waits 4 ms, or a second in a hidden tab.
#[cfg(target_family = "wasm")]
async fn other_tasks() {
    let Ok(channel) = web_sys::MessageChannel::new() else {
        return;
    };
    let message = js_sys::Promise::new(&mut |resolve, _| {
        channel.port1().set_onmessage(Some(&resolve));
        _ = channel.port2().post_message(&0.into());
    });
    _ = wasm_bindgen_futures::JsFuture::from(message).await;
    channel.port1().close();
}
