//! Decides what goes where, before anything is loaded.

pub(super) mod budget;
pub(super) mod ram;
