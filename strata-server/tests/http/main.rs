//! The server over loopback, with mini-next on the CPU.

mod agents;
mod chat;
mod guards;
mod harness;
mod life;
mod messages;
mod pictures;
mod responses;
mod soak;
