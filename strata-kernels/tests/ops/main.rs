//! Each operation against a plain reference, on both devices.

mod kit;
