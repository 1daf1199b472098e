//! The server's life: binding, supervising the engine and shutting down.

use std::io;
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::serve::ListenerExt;
use signal_hook::consts::{SIGINT, SIGTERM};
use strata_model::{ChatError, Model};
use strata_runtime::Engine;
use tokio::sync::oneshot;

use crate::api;
use crate::app::{App, unix_time};
use crate::guard::Guard;
use crate::metrics::Metrics;
use crate::slot::{LoadError, Slot};
use crate::workers::Workers;

/// How long the requests that a fault has failed get to deliver their errors.
const FAULT_GRACE: Duration = Duration::from_secs(3);
/// How often signals, faults and idleness are looked for.
const WATCH_PERIOD: Duration = Duration::from_millis(100);

/// Where and for whom a [`Server`] listens.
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
    /// Frees the engine after this long without a request. The next request loads it again.
    pub idle_unload: Option<Duration>,
    /// The longest that a waiting client goes without a byte.
    pub heartbeat: Duration,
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
            idle_unload: None,
            heartbeat: Duration::from_secs(5),
        }
    }
}

/// Why a server could not start, or had to end.
#[derive(Debug, thiserror::Error)]
pub enum ServerError {
    /// The address is unknown, taken or not ours.
    #[error("cannot listen on {address} ({cause}): choose another with --host or --port")]
    Listen {
        /// The host and port that were asked for.
        address: String,
        /// What the system said.
        cause: io::Error,
    },
    /// Other machines could connect, and nothing would keep them out.
    #[error(
        "other machines can reach {0}: set --api-key or STRATA_API_KEY, or pass --allow-unauthenticated to serve anyone"
    )]
    Exposed(SocketAddr),
    /// The key is empty or could not be sent in a header.
    #[error("the API key must be one or more printable ASCII characters, without spaces")]
    BadKey,
    /// The model's template does not compile.
    #[error(transparent)]
    Chat(#[from] ChatError),
    /// The engine could not be loaded.
    #[error(transparent)]
    Load(LoadError),
    /// The device failed. Only a new process can use it again.
    #[error("the device failed, so the server ends and must be restarted: {0}")]
    Fault(String),
    /// The system refused a thread, a signal handler or a socket option.
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// A bound port and a loaded model.
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    guard: Arc<Guard>,
    app: Arc<App>,
    idle_unload: Option<Duration>,
}

impl Server {
    /// Binds the port, then calls `load` for an engine of `model`. It is called again after each idle unload.
    pub fn start(
        options: ServerOptions,
        model: &Model,
        load: impl Fn() -> Result<Engine, LoadError> + Send + Sync + 'static,
    ) -> Result<Self, ServerError> {
        let failed = |cause| ServerError::Listen { address: format!("{}:{}", options.host, options.port), cause };
        let candidates: Vec<_> = (options.host.as_str(), options.port).to_socket_addrs().map_err(failed)?.collect();
        let guard = Arc::new(Guard::new(&options, &candidates)?);
        let listener = TcpListener::bind(&candidates[..]).map_err(failed)?;
        listener.set_nonblocking(true)?;

        let template = model.chat_template()?;
        let engine = load().map_err(ServerError::Load)?;
        let app = Arc::new(App {
            name: model.name.clone(),
            started: unix_time(),
            context: engine.info().context,
            has_vision: model.vision.is_some(),
            max_picture_pixels: engine.options().max_picture_pixels,
            tokenizer: engine.tokenizer().clone(),
            template,
            slot: Slot::new(engine, Box::new(load)),
            metrics: Metrics::new(&model.name),
            heartbeat: options.heartbeat,
            workers: Workers::start()?,
        });
        Ok(Self { address: listener.local_addr()?, listener, guard, app, idle_unload: options.idle_unload })
    }

    /// The address that it listens on.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves on threads of its own until SIGTERM or Ctrl-C, then lets running answers end. A second signal ends them.
    pub fn run(self) -> Result<(), ServerError> {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
        let signalled = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register(signal, signalled.clone())?;
        }
        let next_signal = async || {
            while !signalled.swap(false, Ordering::Relaxed) {
                tokio::time::sleep(WATCH_PERIOD).await;
            }
        };
        let result = runtime.block_on(async {
            let (drain, draining) = oneshot::channel();
            let twice = async {
                next_signal().await;
                tracing::info!("Stopping once the running answers end. A second Ctrl-C stops at once.");
                drain.send(()).ok();
                next_signal().await;
            };
            tokio::select! {
                result = self.serve(async { draining.await.unwrap_or_default() }) => result,
                () = twice => Ok(()),
            }
        });
        runtime.shutdown_timeout(FAULT_GRACE);
        result
    }

    /// Serves on the caller's tokio runtime until `shutdown` completes and the running answers have ended.
    pub async fn serve(self, shutdown: impl Future<Output = ()> + Send + 'static) -> Result<(), ServerError> {
        let router = api::router(self.app.clone(), self.guard);
        // Without this, a token would wait in the kernel for the one before it to be acknowledged.
        let listener = tokio::net::TcpListener::from_std(self.listener)?.tap_io(|socket| {
            socket.set_nodelay(true).ok();
        });
        let (report_fault, fault_reported) = oneshot::channel();
        let stop_accepting = async {
            tokio::select! {
                () = shutdown => (),
                _ = fault_reported => (),
            }
        };
        let mut serving =
            std::pin::pin!(axum::serve(listener, router).with_graceful_shutdown(stop_accepting).into_future());
        let fault = tokio::select! {
            served = &mut serving => {
                return self.app.slot.fault().map_or(Ok(served?), |fault| Err(ServerError::Fault(fault)));
            }
            fault = supervise(&self.app, self.idle_unload) => fault,
        };
        report_fault.send(()).ok();
        tokio::time::timeout(FAULT_GRACE, serving).await.ok();
        Err(ServerError::Fault(fault))
    }
}

/// Unloads the engine whenever it is idle, and returns once it has failed.
async fn supervise(app: &Arc<App>, idle_unload: Option<Duration>) -> String {
    loop {
        tokio::time::sleep(WATCH_PERIOD).await;
        if let Some(fault) = app.slot.fault() {
            return fault;
        }
        if let Some(limit) = idle_unload {
            let app = app.clone();
            tokio::task::spawn_blocking(move || app.slot.unload_if_idle(limit)).await.ok();
        }
    }
}
