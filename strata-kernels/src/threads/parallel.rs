//! Parallel loops for operations that last microseconds.
//!
//! Waking a pool's threads, and splitting a loop among them by work stealing, each take longer than a small product.
//! So while a list of operations runs, one thread leads and the others poll for a range of the leader's loop, which is
//! handed to all at once. A loop within a task stays on its thread, and one that starts outside a team goes to rayon.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use rayon::ThreadPool;
use rayon::prelude::*;

use super::team::{Body, Team};

/// What a thread is to a team.
enum Role {
    Outsider,
    /// It leads this one, and is in no loop.
    Leader(Arc<Team>),
    Worker,
}

thread_local! {
    static ROLE: Cell<Role> = const { Cell::new(Role::Outsider) };
}

/// Runs `work` on one thread of the pool, with the others as its team.
pub(crate) fn lead<R: Send>(pool: &ThreadPool, work: impl Fn() -> R + Sync) -> R {
    let (team, arrived) = (Arc::new(Team::new(pool.current_num_threads())), AtomicUsize::new(0));
    let results = pool.broadcast(|_| {
        // The first to wake leads, and takes the tasks of those that are late.
        let member = arrived.fetch_add(1, Ordering::Relaxed);
        let outer = ROLE.replace(if member == 0 { Role::Leader(team.clone()) } else { Role::Worker });
        let result = (member == 0).then(|| catch_unwind(AssertUnwindSafe(&work)));
        match result {
            Some(_) => team.dismiss(),
            None => team.follow(member),
        }
        ROLE.set(outer);
        result
    });
    let result = results.into_iter().flatten().next().expect("one thread arrives first");
    result.unwrap_or_else(|panic| resume_unwind(panic))
}

/// Calls `body` with each of `0..count`, in parallel. Neighbouring tasks tend to run in order on one thread.
pub(crate) fn for_each(count: usize, body: impl Fn(usize) + Sync) {
    run_loop(count, &body);
}

/// As [`for_each`], with the results in order.
pub(crate) fn map<R: Send + Sync>(count: usize, body: impl Fn(usize) -> R + Sync) -> Vec<R> {
    let results: Vec<_> = (0..count).map(|_| OnceLock::new()).collect();
    for_each(count, |task| {
        results[task].get_or_init(|| body(task));
    });
    results.into_iter().filter_map(OnceLock::into_inner).collect()
}

/// As [`for_each`], with a task for each item.
pub(crate) fn for_each_of<T: Send>(items: impl Iterator<Item = T>, body: impl Fn(T) + Sync) {
    let items: Vec<_> = items.map(|item| Mutex::new(Some(item))).collect();
    for_each(items.len(), |task| {
        let item = items[task].lock().unwrap_or_else(PoisonError::into_inner).take();
        item.into_iter().for_each(&body);
    });
}

/// As [`for_each`], for tasks that have loops of their own. If the tasks are few, those loops are shared out instead.
pub(crate) fn for_each_outer(count: usize, body: impl Fn(usize) + Sync) {
    if count < rayon::current_num_threads() { (0..count).for_each(body) } else { for_each(count, body) }
}

fn run_loop(count: usize, body: Body) {
    if count <= 1 {
        // The team stays free for a loop within.
        return (0..count).for_each(body);
    }
    let role = ROLE.replace(Role::Worker);
    let Role::Leader(team) = &role else {
        let is_worker = matches!(role, Role::Worker);
        ROLE.set(role);
        return if is_worker { (0..count).for_each(body) } else { (0..count).into_par_iter().for_each(body) };
    };
    // SAFETY: this thread leads, and within a task its role is that of a worker.
    let result = unsafe { team.share(count, body) };
    ROLE.set(role);
    result.unwrap_or_else(|panic| resume_unwind(panic));
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    fn pool(threads: usize) -> ThreadPool {
        rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap()
    }

    #[test]
    fn every_task_runs_once_in_nested_loops_and_concurrent_teams() {
        let check = |pool: &ThreadPool| {
            for count in 0..40 {
                let calls = AtomicUsize::new(0);
                let inner = |task| map(task % 5, |_| calls.fetch_add(1, Ordering::Relaxed)).len();
                let expected: Vec<_> = (0..count).map(|task| task % 5).collect();
                assert_eq!(lead(pool, || [map(count, inner), map(count, inner)]), [expected.clone(), expected.clone()]);
                assert_eq!(calls.into_inner(), 2 * expected.iter().sum::<usize>());
            }
        };
        for pool in [1, 2, 5].map(pool) {
            thread::scope(|scope| {
                scope.spawn(|| check(&pool));
                check(&pool);
            });
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_leaves_the_pool_usable() {
        let pool = pool(3);
        assert!(catch_unwind(AssertUnwindSafe(|| lead(&pool, || for_each(9, |task| assert_ne!(task, 1))))).is_err());
        assert_eq!(lead(&pool, || map(3, |task| task)), [0, 1, 2]);
    }
}
