//! The server over loopback, with mini-next on the CPU.

mod agents;
mod chat;
mod conversations;
mod evaluation;
mod fields;
mod guards;
mod harness;
mod life;
mod limits;
mod messages;
mod pictures;
mod responses;
mod soak;
mod stored;
