//! Writing one array from several threads.

use std::marker::PhantomData;

/// An array that threads write in ranges too scattered to split off beforehand.
#[derive(Clone, Copy)]
pub(crate) struct Scatter<'a, T = f32> {
    values: *mut [T],
    lifetime: PhantomData<&'a mut [T]>,
}

// SAFETY: the values are reached only through `range`, whose callers keep apart.
unsafe impl<T: Send> Sync for Scatter<'_, T> {}
// SAFETY: as above.
unsafe impl<T: Send> Send for Scatter<'_, T> {}

impl<'a, T> Scatter<'a, T> {
    pub(crate) fn new(values: &'a mut [T]) -> Self {
        Self { values, lifetime: PhantomData }
    }

    /// # Safety
    /// The values must be valid for the lifetime chosen.
    pub(crate) unsafe fn from_raw(start: *mut T, count: usize) -> Self {
        Self { values: std::ptr::slice_from_raw_parts_mut(start, count), lifetime: PhantomData }
    }

    /// # Safety
    /// No two ranges in use may overlap.
    #[inline(always)]
    pub(crate) unsafe fn range(self, start: usize, count: usize) -> &'a mut [T] {
        assert!(start + count <= self.values.len());
        // SAFETY: the range is within the array, and the caller vouches that nothing else uses it.
        unsafe { std::slice::from_raw_parts_mut(self.values.cast::<T>().add(start), count) }
    }
}
