//! How a server is set up.

use std::time::Duration;

use strata_runtime::SamplingOptions;

/// The levels of reasoning effort, from least to most. A template that lacks one uses its nearest.
pub const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

/// Where and for whom a [`Server`](crate::Server) listens, and within which limits.
#[derive(Clone)]
pub struct ServerOptions {
    /// The address or name to listen on.
    pub host: String,
    /// The port. Zero takes any free one.
    pub port: u16,
    /// The key that requests must carry.
    pub api_key: Option<String>,
    /// Permits listening beyond loopback without a key.
    pub allow_unauthenticated: bool,
    /// Names that the `Host` header may hold besides `localhost` and IP addresses; `*` for any.
    pub allowed_hosts: Vec<String>,
    /// Origins of other web pages that may call the server; `*` for any.
    pub cors_origins: Vec<String>,
    /// The name under which the model is listed, in place of its own.
    pub alias: Option<String>,
    /// What applies where a request is silent.
    pub defaults: RequestDefaults,
    /// Frees the engine after this long without a request. The next request loads it again.
    pub idle_unload: Option<Duration>,
    /// The longest that a waiting client goes without a byte.
    pub heartbeat: Duration,
    /// The longest that a client may take over its headers, stay idle, pause in a body, or leave a reply unread.
    pub client_timeout: Duration,
    /// The health check fails once work has waited this long without advancing.
    pub stall_timeout: Duration,
    /// The RAM that all requests in progress may take, besides their sequences on the device.
    pub request_bytes: usize,
    /// The RAM for stored responses. Zero stores none.
    pub store_bytes: usize,
}

impl Default for ServerOptions {
    fn default() -> Self {
        Self {
            host: "127.0.0.1".into(),
            port: 8080,
            api_key: None,
            allow_unauthenticated: false,
            allowed_hosts: Vec::new(),
            cors_origins: Vec::new(),
            alias: None,
            defaults: RequestDefaults::default(),
            idle_unload: None,
            heartbeat: Duration::from_secs(5),
            client_timeout: Duration::from_secs(30),
            stall_timeout: Duration::from_secs(120),
            request_bytes: 1 << 30,
            store_bytes: 256 << 20,
        }
    }
}

/// The settings of a request that does not give its own. What is left out here too is the model's to recommend.
#[derive(Clone, Debug, Default)]
pub struct RequestDefaults {
    /// How tokens are chosen, setting by setting.
    pub sampling: SamplingOptions,
    /// The most tokens to generate.
    pub max_tokens: Option<usize>,
    /// The system message of a conversation that has none.
    pub system: Option<String>,
    /// Whether the model reasons before it answers.
    pub thinking: Option<bool>,
    /// How hard it reasons, as one of [`EFFORTS`].
    pub effort: Option<String>,
    /// Closes the reasoning after this many tokens.
    pub thinking_budget: Option<usize>,
}
