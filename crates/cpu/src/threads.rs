//! Sharing a kernel among threads.
//!
//! The calling thread always works too, and pieces are claimed rather than dealt out. So a kernel
//! makes progress however busy the other threads are, and a late helper costs little.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use unspool_ir::{Result, error};

/// Multiplications that are worth waking one more thread for.
const WORK_PER_THREAD: usize = 1 << 20;
/// Waits that spin before they start to give way to other threads.
const SPINS: usize = 2000;

/// The threads that a session may use. Clones share them.
#[derive(Clone, Default)]
pub struct Threads(Choice);

#[derive(Clone, Default)]
enum Choice {
    /// Rayon's current pool.
    #[default]
    Shared,
    Alone,
    /// The calling thread and these.
    Helped(Arc<rayon::ThreadPool>),
}

/// A panic leaves nothing that these locks guard half changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Waits, without sleeping, for something that another running thread is about to do.
fn wait_until(mut has_happened: impl FnMut() -> bool) {
    let mut spins = 0;
    while !has_happened() {
        spins += 1;
        if spins < SPINS {
            std::hint::spin_loop()
        } else {
            std::thread::yield_now()
        }
    }
}

impl Threads {
    /// This many, the calling thread among them, which are not shared with other sessions.
    pub fn exactly(count: usize) -> Result<Self> {
        if count <= 1 {
            return Ok(Self(Choice::Alone));
        }
        let builder = rayon::ThreadPoolBuilder::new().num_threads(count - 1);
        let pool = builder
            .thread_name(|index| format!("unspool-{index}"))
            .build();
        let pool = pool.map_err(|cause| error!(Limit, "cannot start {count} threads: {cause}"))?;
        Ok(Self(Choice::Helped(Arc::new(pool))))
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        match &self.0 {
            Choice::Shared => rayon::current_num_threads(),
            Choice::Alone => 1,
            Choice::Helped(pool) => pool.current_num_threads() + 1,
        }
    }

    /// How many of them this many multiplications repay.
    pub(crate) fn worth(&self, work: usize) -> usize {
        if work < 2 * WORK_PER_THREAD {
            1
        } else {
            self.count().min(work / WORK_PER_THREAD)
        }
    }

    /// Runs `work` once for each of `members`, with its number, each on a thread of its own if one is
    /// free. Gives the first error. No member may wait for one that has not started.
    pub fn each<M: Send>(
        &self,
        members: &mut [M],
        work: impl Fn(usize, &mut M) -> Result<()> + Sync,
    ) -> Result<()> {
        let [own, others @ ..] = members else {
            return Ok(());
        };
        if others.is_empty() {
            return work(0, own);
        }
        let failure = Mutex::new(None);
        let running = AtomicUsize::new(0);
        let attempt = |number, member: &mut M| {
            if let Err(error) = work(number, member) {
                lock(&failure).get_or_insert(error);
            }
        };
        let help = |number, member: &mut M| {
            // A panic must count as an end too, or the wait below would never end.
            struct Running<'a>(&'a AtomicUsize);
            impl Drop for Running<'_> {
                fn drop(&mut self) {
                    self.0.fetch_sub(1, Ordering::Release);
                }
            }
            running.fetch_add(1, Ordering::Relaxed);
            let _running = Running(&running);
            attempt(number, member);
        };
        self.in_scope(|scope| {
            for (member, number) in others.iter_mut().zip(1..) {
                let help = &help;
                scope.spawn(move |_| help(number, member));
            }
            attempt(0, own);
            // The scope would put this thread to sleep, and waking takes longer than the rest.
            wait_until(|| running.load(Ordering::Acquire) == 0);
        });
        lock(&failure).take().map_or(Ok(()), Err)
    }

    fn in_scope<'scope>(&self, work: impl FnOnce(&rayon::Scope<'scope>)) {
        match &self.0 {
            Choice::Helped(pool) => pool.in_place_scope(work),
            Choice::Shared | Choice::Alone => rayon::in_place_scope(work),
        }
    }

    /// Gives each piece to `work`, with the member that claims it. An error stops all members.
    pub fn share<M: Send, Piece>(
        &self,
        members: &mut [M],
        pieces: impl Iterator<Item = Piece> + Send,
        work: impl Fn(Piece, &mut M) -> Result<()> + Sync,
    ) -> Result<()> {
        let pieces = Mutex::new(Some(pieces));
        self.each(members, |_, member| {
            loop {
                let Some(piece) = lock(&pieces).as_mut().and_then(Iterator::next) else {
                    return Ok(());
                };
                work(piece, member).inspect_err(|_| *lock(&pieces) = None)?;
            }
        })
    }

    /// Calls `work` on every part in each of `rounds`, and on none before the previous round is done.
    /// Each thread keeps to one part, whose data then stays in its cache, unless another is late.
    pub(crate) fn rounds<Part: Send>(
        &self,
        parts: &[Mutex<Part>],
        rounds: usize,
        work: impl Fn(usize, &mut Part) -> Result<()> + Sync,
    ) -> Result<()> {
        let count = parts.len();
        let unclaimed: Vec<_> = parts.iter().map(|_| AtomicUsize::new(0)).collect();
        let done = AtomicUsize::new(0);
        let is_over = AtomicBool::new(false);
        let round = || done.load(Ordering::Acquire) / count;
        self.each(&mut vec![(); count], |own, ()| {
            // However this thread leaves, the others have nothing more to wait for.
            struct Leaving<'a>(&'a AtomicBool);
            impl Drop for Leaving<'_> {
                fn drop(&mut self) {
                    self.0.store(true, Ordering::Relaxed);
                }
            }
            let _leaving = Leaving(&is_over);
            loop {
                let present = round();
                if present == rounds || is_over.load(Ordering::Relaxed) {
                    return Ok(());
                }
                for part in (own..count).chain(0..own) {
                    let order = Ordering::Relaxed;
                    if unclaimed[part]
                        .compare_exchange(present, present + 1, order, order)
                        .is_ok()
                    {
                        work(present, &mut lock(&parts[part]))?;
                        done.fetch_add(1, Ordering::AcqRel);
                    }
                }
                wait_until(|| round() != present || is_over.load(Ordering::Relaxed));
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use unspool_ir::bail;

    use super::*;

    #[test]
    fn every_piece_is_done_once_and_an_error_is_kept() {
        let threads = Threads::exactly(3).unwrap();
        let mut sums = [0; 3];
        threads
            .share(&mut sums, 1..=1000, |piece, sum| Ok(*sum += piece))
            .unwrap();
        assert_eq!(sums.iter().sum::<i32>(), 500_500);
        let endless = threads.share(&mut sums, 0_u64.., |piece, _| match piece {
            7 => bail!(Invalid, "seven"),
            _ => Ok(()),
        });
        assert_eq!(endless.unwrap_err().to_string(), "seven");
    }

    #[test]
    fn rounds_keep_their_order_with_fewer_threads_than_parts() {
        let parts: Vec<_> = (0..5).map(|_| Mutex::new(0)).collect();
        let calls = AtomicUsize::new(0);
        let rounds = Threads::exactly(2)
            .unwrap()
            .rounds(&parts, 200, |round, visits| {
                assert_eq!(
                    (calls.fetch_add(1, Ordering::Relaxed) / 5, *visits),
                    (round, round)
                );
                *visits += 1;
                Ok(())
            });
        assert_eq!((rounds, calls.into_inner()), (Ok(()), 1000));
    }
}
