//! Each operation against a plain reference, on both devices.

mod attention;
mod kit;
