//! The order of a picture's patches.

use super::bindings::PatchGrid;

impl PatchGrid {
    /// The number of patches.
    pub fn count(self) -> usize {
        self.rows as usize * self.columns as usize
    }

    /// A patch's row and column.
    pub(crate) fn place(self, patch: usize) -> [usize; 2] {
        let (group, across) = (patch / 4, self.columns as usize / 2);
        [group / across * 2 + patch / 2 % 2, group % across * 2 + patch % 2]
    }
}
