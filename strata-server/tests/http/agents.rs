//! The shapes of the requests that coding agents send.
