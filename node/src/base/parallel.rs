//! Spreads file work over the machine's cores.

use std::sync::atomic::{AtomicUsize, Ordering};

/// Past this the threads mostly wait for each other in the kernel.
const MAX_THREADS: usize = 8;

/// In the order of the items. A thread takes `batch` of them at a time, so fewer than two batches start none.
pub(crate) fn map<T: Sync, U: Send>(items: &[T], batch: usize, work: impl Fn(&T) -> U + Sync) -> Vec<U> {
    if items.len() < 2 * batch {
        return items.iter().map(work).collect();
    }
    let (batches, next) = (Vec::from_iter(items.chunks(batch)), AtomicUsize::new(0));
    let take_batches = || {
        let numbers = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        let done = numbers
            .map_while(|number| Some((number, Vec::from_iter(batches.get(number)?.iter().map(&work)))));
        done.collect::<Vec<_>>()
    };
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
    let mut done = std::thread::scope(|scope| {
        // A thread that cannot be started leaves its share to the others.
        let start = |_| std::thread::Builder::new().spawn_scoped(scope, take_batches).ok();
        let (helpers, mut done) = (Vec::from_iter((1..threads).filter_map(start)), take_batches());
        for helper in helpers {
            done.extend(helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        done
    });
    done.sort_by_key(|(number, _)| *number);
    done.into_iter().flat_map(|(_, results)| results).collect()
}
