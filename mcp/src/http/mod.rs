//! Streamable HTTP. Each request is authenticated and served by itself, so there is no session to
//! steal or to keep.

mod auth;
mod keys;
mod replay;

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, to_bytes};
use axum::extract::{Request, State};
use axum::http::{HeaderValue, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::{GracefulShutdown, Watcher};
use hyper_util::service::TowerToHyperService;
use pg_deputy_core::crypto;
use pg_deputy_support::{now, stop_signal};
use rmcp::model::RequestId;
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};
use serde::Deserialize;
use serde_json::Value;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;
use url::Url;

use self::auth::{Denied, METADATA_PATH, Proofs, Resource};
pub use self::keys::Issuer;
use crate::server::{Caller, MAX_REQUEST, Server, Toolbox};

const SESSION: &str = "mcp-session-id";

/// For each of a TLS handshake, a request's head and its body.
const READ_TIMEOUT: Duration = Duration::from_secs(30);
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Settings {
    pub listen: SocketAddr,
    pub url: Url,
    pub tls: Option<TlsAcceptor>,
    pub allowed_origins: Vec<String>,
    pub require_dpop: bool,
    pub issuer: Issuer,
}

struct Gate {
    resource: Resource,
    toolbox: Arc<Toolbox>,
    mcp: StreamableHttpService<Server, NeverSessionManager>,
}

pub async fn serve(settings: Settings, toolbox: Arc<Toolbox>) -> Result<(), String> {
    let Settings { listen, url, tls, allowed_origins, require_dpop, issuer } = settings;
    let hosts = ["localhost", "127.0.0.1", "::1"].into_iter().chain(url.host_str());
    let config = StreamableHttpServerConfig::default()
        .with_legacy_session_mode(false)
        .with_allowed_hosts(hosts)
        .with_allowed_origins(allowed_origins)
        .enforce_origin_validation();
    let server = Server { toolbox: toolbox.clone(), caller: None };
    let scopes = toolbox.tools.iter().flat_map(|tool| tool.scopes.iter()).collect();
    let gate = Arc::new(Gate {
        resource: Resource { url, issuer, require_dpop, scopes, proofs: Proofs::new() },
        mcp: StreamableHttpService::new(move || Ok(server.clone()), Arc::default(), config),
        toolbox,
    });
    let refresher = gate.clone();
    tokio::spawn(async move { refresher.resource.issuer.keep_fresh().await });

    // Proofs are dated in whole seconds, and none of this second can be told from an old one.
    sleep(Duration::from_secs_f64((gate.resource.proofs.started - now()).max(0.0))).await;
    let mut stop = pin!(stop_signal().map_err(|error| error.to_string())?);
    let listener = TcpListener::bind(listen).await;
    let listener = listener.map_err(|error| format!("cannot listen on {listen}: {error}"))?;
    tracing::info!(%listen, url = %gate.resource.url, "ready");

    let router = Router::new().fallback(route).with_state(gate);
    let connections = GracefulShutdown::new();
    loop {
        tokio::select! {
            () = &mut stop => break,
            accepted = listener.accept() => match accepted {
                Ok((socket, _)) => {
                    tokio::spawn(converse(socket, tls.clone(), router.clone(), connections.watcher()));
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    sleep(Duration::from_millis(100)).await;
                }
            },
        }
    }
    drop(listener);
    // Calls that are still waiting end with the process, which closes their connections.
    let _ = timeout(DRAIN_TIMEOUT, connections.shutdown()).await;
    Ok(())
}

/// An error here is the client's, and ends only its connection.
async fn converse(
    socket: TcpStream,
    tls: Option<TlsAcceptor>,
    router: Router,
    drain: Watcher,
) -> Option<()> {
    socket.set_nodelay(true).ok()?;
    let stream = match tls {
        Some(tls) => Either::Left(timeout(READ_TIMEOUT, tls.accept(socket)).await.ok()?.ok()?),
        None => Either::Right(socket),
    };
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(READ_TIMEOUT)
        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(router));
    drain.watch(connection).await.ok()
}

async fn route(State(gate): State<Arc<Gate>>, request: Request) -> Response {
    let (resource, headers) = (&gate.resource, request.headers().clone());
    let asked = request.uri().path().trim_end_matches('/').to_owned();
    let is = |path: &str| asked == path.trim_end_matches('/');
    let answer = if is(resource.url.path()) {
        gate.admit(request).await
    } else if request.method() == Method::GET
        && (is(resource.metadata_url().path()) || is(METADATA_PATH))
    {
        resource.metadata().await.map(|metadata| Json(metadata).into_response())
    } else {
        Ok((StatusCode::NOT_FOUND, format!("MCP is served at {}", resource.url)).into_response())
    };
    answer.unwrap_or_else(|denied| resource.refuse(denied, &headers))
}

impl Gate {
    async fn admit(&self, request: Request) -> Result<Response, Denied> {
        let (mut parts, body) = request.into_parts();
        let caller = self.resource.authenticate(&parts).await?;
        let body = match timeout(READ_TIMEOUT, to_bytes(body, MAX_REQUEST)).await {
            Ok(Ok(body)) => body,
            Ok(Err(_)) => {
                let why = "a request may be at most 1 MiB: send less at once";
                return Ok((StatusCode::PAYLOAD_TOO_LARGE, why).into_response());
            }
            Err(_) => return Ok(StatusCode::REQUEST_TIMEOUT.into_response()),
        };
        // rmcp answers a body that is not JSON.
        let message: Value = serde_json::from_slice(&body).unwrap_or_default();
        self.check_scope(&caller, &message)?;

        parts.extensions.insert(caller.clone());
        let mut response = self.mcp.handle(Request::from_parts(parts, Body::from(body))).await;
        // Before protocol 2026-07-28 a cancellation is a request of its own. A session id, which
        // grants nothing, says which of the user's clients sent it.
        if message["method"] == "initialize"
            && let Ok(id) = HeaderValue::from_str(&crypto::random_id())
        {
            response.headers_mut().insert(SESSION, id);
        }
        if message["method"] == "notifications/cancelled"
            && response.status().is_success()
            && let Ok(id) = RequestId::deserialize(&message["params"]["requestId"])
        {
            self.toolbox.calls.cancel(&caller.name(id));
        }
        Ok(response.into_response())
    }

    /// Only a 403 makes a client ask the user for more. The issuer and the database check again.
    fn check_scope(&self, caller: &Caller, message: &Value) -> Result<(), Denied> {
        let name = message["params"]["name"].as_str().filter(|_| message["method"] == "tools/call");
        match name.and_then(|name| self.toolbox.tool(name)) {
            Some(tool) if tool.narrow(caller.scopes.as_ref()).is_none() => {
                // With those that it has, so that the next token loses none.
                let held = caller.scopes.iter().flat_map(|scopes| scopes.iter());
                let kept = held.filter(|scope| self.resource.scopes.contains(scope));
                let wanted = tool.scopes.iter().chain(kept).collect();
                Err(Denied::Scope { wanted, message: tool.lacks_scope().message })
            }
            _ => Ok(()),
        }
    }
}
