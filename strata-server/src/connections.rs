//! Listens, and serves each connection within time limits, so that no client can hold on to one by doing nothing.

use std::future::poll_fn;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_io_timeout::TimeoutWriter;

const MAX_CONNECTIONS: usize = 2048;
/// The size of a connection's buffers, and so the limit on a request's headers.
pub(crate) const BUFFER_BYTES: usize = 64 << 10;
/// A connection that is asked to close gets this long to send its first request.
const GRACE: Duration = Duration::from_secs(1);

/// Binds the first address that can be bound. `localhost` names two, and clients differ in which they try, so one that
/// stands for it brings in the other.
pub(crate) fn bind(candidates: &[SocketAddr]) -> io::Result<Vec<std::net::TcpListener>> {
    let mut listeners = vec![std::net::TcpListener::bind(candidates)?];
    let address = listeners[0].local_addr()?;
    let other: Option<IpAddr> = match address.ip() {
        IpAddr::V4(Ipv4Addr::LOCALHOST | Ipv4Addr::UNSPECIFIED) => Some(Ipv6Addr::LOCALHOST.into()),
        IpAddr::V6(Ipv6Addr::LOCALHOST | Ipv6Addr::UNSPECIFIED) => Some(Ipv4Addr::LOCALHOST.into()),
        _ => None,
    };
    if let Some(other) = other.map(|ip| SocketAddr::new(ip, address.port())) {
        match std::net::TcpListener::bind(other) {
            Ok(listener) => listeners.push(listener),
            // On most systems `::` covers IPv4 by itself.
            Err(error) if error.kind() == io::ErrorKind::AddrInUse && address.ip() != Ipv6Addr::UNSPECIFIED => {
                tracing::warn!("another program listens on {other}, so clients must use {address} and not `localhost`");
            }
            // The machine lacks that version of IP.
            Err(_) => {}
        }
    }
    listeners.iter().try_for_each(|listener| listener.set_nonblocking(true))?;
    Ok(listeners)
}

/// Accepts connections until `stop` completes, and then lets the requests that have begun end.
pub(crate) async fn serve(
    listeners: Vec<std::net::TcpListener>,
    router: Router,
    timeout: Duration,
    stop: impl Future<Output = ()>,
) -> io::Result<()> {
    let listeners = listeners.into_iter().map(TcpListener::from_std).collect::<io::Result<Vec<_>>>()?;
    let (ask_to_close, mut connections) = (watch::Sender::new(()), JoinSet::new());
    let accept = async {
        loop {
            let accepted = poll_fn(|context| {
                let mut polls = listeners.iter().map(|listener| listener.poll_accept(context));
                polls.find(Poll::is_ready).unwrap_or(Poll::Pending)
            });
            let accepted = accepted.await;
            let mut is_crowded = accepted.as_ref().is_err_and(|error| error.kind() != io::ErrorKind::ConnectionAborted);
            if let Ok((socket, _)) = accepted {
                connections.spawn(serve_connection(socket, router.clone(), timeout, ask_to_close.subscribe()));
            }
            while connections.try_join_next().is_some() {}
            is_crowded |= connections.len() >= MAX_CONNECTIONS;
            // Out of descriptors or places: idle connections make way, and the others close after their request.
            if is_crowded {
                ask_to_close.send_replace(());
                let ended = async { connections.join_next().await.map(drop) };
                if let Ok(None) = tokio::time::timeout(timeout, ended).await {
                    tokio::time::sleep(GRACE).await;
                }
            }
        }
    };
    tokio::select! {
        () = stop => {}
        () = accept => {}
    }
    drop((listeners, ask_to_close));
    while connections.join_next().await.is_some() {}
    Ok(())
}

async fn serve_connection(socket: TcpStream, router: Router, timeout: Duration, mut closing: watch::Receiver<()>) {
    // Without this, a token would wait in the kernel for the one before it to be acknowledged.
    socket.set_nodelay(true).ok();
    let mut socket = TimeoutWriter::new(socket);
    socket.set_timeout(Some(timeout));
    let (has_asked, router) = (AtomicBool::new(false), TowerToHyperService::new(router));
    let service = service_fn(|request| {
        has_asked.store(true, Ordering::Relaxed);
        router.call(request)
    });
    let mut builder = http1::Builder::new();
    // The time for headers runs from the end of the last response, so it limits idle connections too.
    builder.timer(TokioTimer::new()).header_read_timeout(timeout).max_buf_size(BUFFER_BYTES);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(Box::pin(socket)), service));
    tokio::select! {
        _ = &mut connection => return,
        _ = closing.changed() => {}
    }
    if !has_asked.load(Ordering::Relaxed) && tokio::time::timeout(GRACE, &mut connection).await.is_ok() {
        return;
    }
    if has_asked.load(Ordering::Relaxed) {
        connection.as_mut().graceful_shutdown();
        connection.await.ok();
    }
}
