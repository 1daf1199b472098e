//! Decides who may talk to the server.
//!
//! Any web page can make a browser send requests to a local port. It either gives itself away in `Origin`, or points
//! a name of its own at this machine, which shows in `Host`.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use subtle::ConstantTimeEq;
use tower_http::cors::{AllowHeaders, AllowMethods, AllowOrigin, CorsLayer};

use crate::error::{ApiError, Dialect};
use crate::{ServerError, ServerOptions};

pub(crate) struct Guard {
    key: Option<String>,
    hosts: Vec<String>,
    origins: Vec<String>,
}

impl Guard {
    pub fn new(options: &ServerOptions, addresses: &[SocketAddr]) -> Result<Self, ServerError> {
        let key = options.api_key.clone();
        if key.as_ref().is_some_and(|key| key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic())) {
            return Err(ServerError::BadKey);
        }
        let mut hosts = options.allowed_hosts.clone();
        // No public name server answers for these, so no web page can have them as its name.
        hosts.extend(["localhost", "localhost.", "host.docker.internal", "host.containers.internal"].map(String::from));
        hosts.push(options.host.clone());
        match addresses.iter().find(|address| !address.ip().is_loopback()) {
            // We cannot know the names that a network has for this machine, and a foreign page does not know the key.
            Some(_) if key.is_some() => hosts.push("*".into()),
            Some(&address) if !options.allow_unauthenticated => return Err(ServerError::Exposed(address)),
            _ => {}
        }
        let origins = options.cors_origins.iter().map(|origin| origin.trim_end_matches('/').to_owned()).collect();
        Ok(Self { key, hosts, origins })
    }

    pub fn cors(&self) -> CorsLayer {
        let origins = self.origins.clone();
        CorsLayer::new()
            .allow_origin(AllowOrigin::predicate(move |origin, _| lists(&origins, origin.as_bytes())))
            .allow_methods(AllowMethods::mirror_request())
            .allow_headers(AllowHeaders::mirror_request())
    }

    fn check_site(&self, headers: &HeaderMap) -> Result<(), &'static str> {
        // Load balancers probe with HTTP/1.0 and no `Host`, which no browser leaves out.
        if !headers.contains_key(header::HOST) && !headers.contains_key(header::ORIGIN) {
            return Ok(());
        }
        let host = headers.get(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
        let is_ours = |host: &Authority| {
            host.host().trim_matches(['[', ']']).parse::<IpAddr>().is_ok() || lists(&self.hosts, host.host().as_bytes())
        };
        let host = host.filter(is_ours).ok_or("this Host is not allowed: name it with --allow-host")?;
        let Some(origin) = headers.get(header::ORIGIN) else { return Ok(()) };
        let own = ["http", "https"].map(|scheme| format!("{scheme}://{host}"));
        if lists(&own, origin.as_bytes()) || lists(&self.origins, origin.as_bytes()) {
            Ok(())
        } else {
            Err("requests from other web pages are not allowed: name the page's origin with --cors")
        }
    }

    fn admits(&self, headers: &HeaderMap) -> bool {
        let Some(key) = &self.key else { return true };
        let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
        let bearer = text("authorization").and_then(|value| value.split_once(' '));
        let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token);
        [bearer, text("x-api-key")].iter().flatten().any(|given| given.trim().as_bytes().ct_eq(key.as_bytes()).into())
    }
}

fn lists(allowed: &[String], name: &[u8]) -> bool {
    allowed.iter().any(|entry| entry == "*" || entry.as_bytes().eq_ignore_ascii_case(name))
}

pub(crate) async fn require_own_site(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Response {
    match guard.check_site(request.headers()) {
        Ok(()) => next.run(request).await,
        Err(reason) => ApiError::new(StatusCode::FORBIDDEN, reason).response(Dialect::of(request.uri())),
    }
}

pub(crate) async fn require_key(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Response {
    if guard.admits(request.headers()) {
        return next.run(request).await;
    }
    let reason = "the API key is missing or wrong: send it as `Authorization: Bearer KEY` or `x-api-key: KEY`";
    ApiError::new(StatusCode::UNAUTHORIZED, reason).response(Dialect::of(request.uri()))
}
