//! Threads that run one thread's loops with it. Member 0 leads, and each member has a queue of neighbouring tasks.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::PoisonError;

use super::spin;
use super::sync::Mutex;
use super::sync::atomic::{AtomicBool, AtomicPtr, Ordering};
use super::tasks::{Apart, Tasks};

pub(super) type Body<'a> = &'a (dyn Fn(usize) + Sync);
type Panic = Box<dyn Any + Send>;

pub(super) struct Team {
    tasks: Tasks,
    /// Points to the loop's [`Body`], which lives until every task is counted as finished.
    body: Apart<AtomicPtr<()>>,
    panic: Mutex<Option<Panic>>,
    is_dismissed: Apart<AtomicBool>,
}

impl Team {
    pub(super) fn new(members: usize) -> Self {
        Self {
            tasks: Tasks::new(members),
            body: Apart(AtomicPtr::new(std::ptr::null_mut())),
            panic: Mutex::new(None),
            is_dismissed: Apart(AtomicBool::new(false)),
        }
    }

    /// Runs a loop to its end, and gives a panic from it if there was any.
    ///
    /// # Safety
    /// Only the leader may call this, and not from within a task.
    pub(super) unsafe fn share(&self, count: usize, body: Body) -> Result<(), Panic> {
        self.body.0.store((&raw const body).cast_mut().cast(), Ordering::Relaxed);
        self.tasks.deal(count);
        self.work(0);
        spin::until(|| self.tasks.are_finished());
        self.panic.lock().unwrap_or_else(PoisonError::into_inner).take().map_or(Ok(()), Err)
    }

    /// Helps with every loop until the team is dismissed.
    pub(super) fn follow(&self, member: usize) {
        let is_dismissed = || self.is_dismissed.0.load(Ordering::Acquire);
        while !is_dismissed() {
            self.work(member);
            spin::until(|| self.tasks.has_any(member) || is_dismissed());
        }
    }

    pub(super) fn dismiss(&self) {
        self.is_dismissed.0.store(true, Ordering::Release);
    }

    /// Runs a member's own tasks from the front, then those that slower members have left, from the back.
    fn work(&self, member: usize) {
        for queue in (member..self.tasks.queues()).chain(0..member) {
            let mut finished = 0;
            while let Some(task) = self.tasks.take(queue, queue == member) {
                // SAFETY: this task is not yet counted, so the `share` that stored the body before it has not returned.
                let body = unsafe { *self.body.0.load(Ordering::Relaxed).cast::<Body>() };
                if let Err(panic) = catch_unwind(AssertUnwindSafe(|| body(task))) {
                    *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic);
                }
                finished += 1;
            }
            self.tasks.finish(finished);
        }
    }
}
