//! Simulated time: it stands still while anything can run, and then jumps to the next timer.

use std::cell::Cell;
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use keelson_store::Store;
use tokio::time::Instant;

/// 2030-01-01, in Unix time.
const START: Duration = Duration::from_secs(1_893_456_000);

thread_local! {
    /// The Unix time of the simulation that runs on this thread.
    static WALL_CLOCK: Cell<Option<Duration>> = const { Cell::new(None) };
}

/// Runs a simulation on this thread, with Tokio's clock and the wall clock both simulated.
pub fn run<T>(store: &Store, simulation: impl Future<Output = T>) -> T {
    let (store, started) = (store.clone(), Arc::new(OnceLock::new()));
    let origin = started.clone();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        // The store commits on a thread of its own. A task that waits for it is not idle, so time must not jump.
        .on_thread_park(move || block_on(store.ping()))
        .on_thread_unpark(move || WALL_CLOCK.set(Some(START + origin.get().map_or(Duration::ZERO, Instant::elapsed))))
        .build()
        .expect("a runtime");
    WALL_CLOCK.set(Some(START));
    let outcome = runtime.block_on(async {
        started.get_or_init(Instant::now);
        simulation.await
    });
    WALL_CLOCK.set(None);
    outcome
}

fn block_on(future: impl Future) {
    struct Unpark(Thread);

    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    let (mut future, waker) = (pin!(future), Waker::from(Arc::new(Unpark(thread::current()))));
    while future.as_mut().poll(&mut Context::from_waker(&waker)).is_pending() {
        thread::park();
    }
}

/// Takes the place of the C library's function in this binary, so that the code under test needs no clock to be
/// handed to it. Deadlines that come from timestamps would otherwise never pass.
///
/// # Safety
/// `time` must be valid for a write.
#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(clock: libc::clockid_t, time: *mut libc::timespec) -> libc::c_int {
    let Some(now) = WALL_CLOCK.get().filter(|_| clock == libc::CLOCK_REALTIME) else {
        // SAFETY: the system call writes one `timespec`, for which the caller vouches.
        return unsafe { libc::syscall(libc::SYS_clock_gettime, clock, time) } as libc::c_int;
    };
    // SAFETY: the caller vouches for `time`.
    unsafe { time.write(libc::timespec { tv_sec: now.as_secs() as _, tv_nsec: now.subsec_nanos().into() }) };
    0
}

#[test]
fn time_jumps_to_timers_but_not_over_commits() {
    use std::time::{SystemTime, UNIX_EPOCH};

    let (store, hour) = (Store::in_memory(), Duration::from_secs(3600));
    run(&store, async {
        for _ in 0..100 {
            assert_eq!(tokio::time::timeout(hour, store.ping()).await, Ok(true));
        }
        tokio::time::sleep(hour).await;
        assert_eq!(SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs(), (START + hour).as_secs());
    });
}
