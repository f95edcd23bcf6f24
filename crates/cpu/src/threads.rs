//! Sharing a kernel among threads.
//!
//! The calling thread always works too, and pieces are claimed rather than dealt out. So a kernel
//! makes progress however busy the other threads are, and a late helper costs little.
//!
//! Waking a thread takes as long as a small kernel, so a helper stays awake for a while after each.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use unspool_ir::{Result, error};

/// Multiplications that are worth waking one more thread for.
const WORK_PER_THREAD: usize = 1 << 20;
/// The same for one that is awake.
const WORK_PER_WAKEFUL_THREAD: usize = 1 << 18;
/// How long a thread looks for more work, or for the end of the others', before it goes to sleep.
const WAKEFUL_TIME: Duration = Duration::from_micros(300);
/// Waits that spin before they start to give way to other threads.
const SPINS: usize = 2000;

/// The threads that a session may use. Clones share them.
#[derive(Clone, Default)]
pub struct Threads(Choice);

#[derive(Clone, Default)]
enum Choice {
    /// The pool of rayon's that the calling thread is in, or else [`SHARED`].
    #[default]
    Shared,
    Alone,
    /// The calling thread and these.
    Helped(Arc<Helpers>),
}

/// With a calling thread, as many as rayon's global pool has. That pool would have one too many, which
/// every kernel would wake for nothing.
static SHARED: LazyLock<Option<Helpers>> = LazyLock::new(|| {
    let count = rayon::current_num_threads() - 1;
    (count > 0).then(|| Helpers::new(count).ok())?
});

struct Helpers {
    pool: rayon::ThreadPool,
    /// How many of them are looking for work.
    wakeful: Arc<AtomicUsize>,
    /// How many no kernel has hired.
    free: AtomicUsize,
}

/// Helpers that are one kernel's until this is dropped.
struct Hired<'a> {
    from: &'a Helpers,
    count: usize,
}

impl Drop for Hired<'_> {
    fn drop(&mut self) {
        self.from.free.fetch_add(self.count, Ordering::Relaxed);
    }
}

impl Helpers {
    fn new(count: usize) -> Result<Self, rayon::ThreadPoolBuildError> {
        let builder = rayon::ThreadPoolBuilder::new().num_threads(count);
        Ok(Self {
            pool: builder
                .thread_name(|index| format!("unspool-{index}"))
                .build()?,
            wakeful: Arc::default(),
            free: AtomicUsize::new(count),
        })
    }

    /// As many of `wanted` as are free.
    fn hire(&self, wanted: usize) -> Hired<'_> {
        let order = Ordering::Relaxed;
        let (Ok(free) | Err(free)) = self
            .free
            .fetch_update(order, order, |free| Some(free.saturating_sub(wanted)));
        Hired {
            from: self,
            count: free.min(wanted),
        }
    }

    /// Keeps the helper that calls this awake, once it has ended its present job.
    fn stay_awake(&self) {
        thread_local!(static IS_WAKEFUL: Cell<bool> = const { Cell::new(false) });
        if IS_WAKEFUL.get() {
            return;
        }
        let wakeful = self.wakeful.clone();
        self.pool.spawn(move || {
            if IS_WAKEFUL.replace(true) {
                return;
            }
            wakeful.fetch_add(1, Ordering::Relaxed);
            let mut worked = Instant::now();
            wait_until(|| {
                if rayon::yield_now() == Some(rayon::Yield::Executed) {
                    worked = Instant::now();
                }
                worked.elapsed() > WAKEFUL_TIME
            });
            wakeful.fetch_sub(1, Ordering::Relaxed);
            IS_WAKEFUL.set(false);
        });
    }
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

/// A browser has none to share, and its download should not hold the code for them.
const HAS_THREADS: bool = !cfg!(target_family = "wasm");

impl Threads {
    /// Only the calling thread.
    pub(crate) const ALONE: Self = Self(Choice::Alone);

    /// This many, the calling thread among them, which are not shared with other sessions.
    pub fn exactly(count: usize) -> Result<Self> {
        if count <= 1 || !HAS_THREADS {
            return Ok(Self::ALONE);
        }
        let helpers = Helpers::new(count - 1);
        let helpers =
            helpers.map_err(|cause| error!(Limit, "cannot start {count} threads: {cause}"))?;
        Ok(Self(Choice::Helped(Arc::new(helpers))))
    }

    /// `None` if it has none, or the calling thread is in a pool of its user's.
    fn helpers(&self) -> Option<&Helpers> {
        match &self.0 {
            Choice::Shared if rayon::current_thread_index().is_none() => SHARED.as_ref(),
            Choice::Shared | Choice::Alone => None,
            Choice::Helped(helpers) => Some(helpers),
        }
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        match &self.0 {
            _ if !HAS_THREADS => 1,
            Choice::Shared => rayon::current_num_threads(),
            Choice::Alone => 1,
            Choice::Helped(helpers) => helpers.pool.current_num_threads() + 1,
        }
    }

    /// How many of them this many multiplications repay.
    pub(crate) fn worth(&self, work: usize) -> usize {
        if work < 2 * WORK_PER_WAKEFUL_THREAD || !HAS_THREADS {
            return 1;
        }
        let wakeful = self
            .helpers()
            .map_or(0, |helpers| helpers.wakeful.load(Ordering::Relaxed));
        let without_waking = (work / WORK_PER_WAKEFUL_THREAD).min(1 + wakeful);
        (work / WORK_PER_THREAD)
            .max(without_waking)
            .min(self.count())
    }

    /// Runs `work` once for each of `members`, with its number, each on a thread of its own if one is
    /// free. Gives the first error. No member may wait for one that has not started.
    pub fn each<M: Send>(
        &self,
        members: &mut [M],
        work: impl Fn(usize, &mut M) -> Result<()> + Sync,
    ) -> Result<()> {
        if !HAS_THREADS {
            let mut numbered = members.iter_mut().enumerate();
            return numbered.try_for_each(|(number, member)| work(number, member));
        }
        let [own, others @ ..] = members else {
            return Ok(());
        };
        if others.is_empty() {
            return work(0, own);
        }
        let failure = Mutex::new(None);
        let helpers = self.helpers();
        // Members for which no helper is free stay with this thread, which would otherwise wait for
        // another session's kernel.
        let hired = helpers.map(|helpers| helpers.hire(others.len()));
        let helped = hired.as_ref().map_or(others.len(), |hired| hired.count);
        let (others, kept) = others.split_at_mut(helped);
        let unfinished = AtomicUsize::new(helped);
        let attempt = |number, member: &mut M| {
            if let Err(error) = work(number, member) {
                lock(&failure).get_or_insert(error);
            }
        };
        let help = |number, member: &mut M| {
            helpers.inspect(|helpers| helpers.stay_awake());
            attempt(number, member);
            unfinished.fetch_sub(1, Ordering::Release);
        };
        self.in_scope(|scope| {
            for (member, number) in others.iter_mut().zip(1..) {
                let help = &help;
                scope.spawn(move |_| help(number, member));
            }
            attempt(0, own);
            for (member, number) in kept.iter_mut().zip(1 + helped..) {
                attempt(number, member);
            }
            // Unless this thread is a pool's, the scope puts it to sleep, and waking takes longer than the rest.
            let began = Instant::now();
            let has_ended = || unfinished.load(Ordering::Acquire) == 0;
            wait_until(|| helpers.is_none() || has_ended() || began.elapsed() > WAKEFUL_TIME);
        });
        lock(&failure).take().map_or(Ok(()), Err)
    }

    fn in_scope<'scope>(&self, work: impl FnOnce(&rayon::Scope<'scope>)) {
        match self.helpers() {
            Some(helpers) => helpers.pool.in_place_scope(work),
            None => rayon::in_place_scope(work),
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
            .share(&mut sums, 1..=1000, |piece, sum| {
                *sum += piece;
                Ok(())
            })
            .unwrap();
        assert_eq!(sums.iter().sum::<i32>(), 500_500);
        let endless = threads.share(&mut sums, 0_u64.., |piece, _| match piece {
            7 => bail!(Invalid, "seven"),
            _ => Ok(()),
        });
        assert_eq!(endless.unwrap_err().to_string(), "seven");
    }

    #[test]
    fn a_kernel_does_not_wait_for_the_helper_that_another_has() {
        let threads = &Threads::exactly(2).unwrap();
        let meeting = &std::sync::Barrier::new(2);
        let hold_the_helper = |number, _: &mut ()| {
            for _ in 0..2 * number {
                meeting.wait();
            }
            Ok(())
        };
        std::thread::scope(|scope| {
            scope.spawn(|| threads.each(&mut [(); 2], hold_the_helper));
            meeting.wait();
            let mut numbers = [9; 3];
            threads
                .each(&mut numbers, |number, own| {
                    *own = number;
                    Ok(())
                })
                .unwrap();
            meeting.wait();
            assert_eq!(numbers, [0, 1, 2]);
        });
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
