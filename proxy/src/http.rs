//! The two small HTTP servers: health and metrics, and the issuer's CIBA callbacks.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE};
use axum::http::{HeaderMap, StatusCode};
use axum::response::IntoResponse;
use axum::routing::{get, post};
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::metrics;
use crate::proxy::Proxy;
use crate::serve::accept;
use crate::wire::Stream;

const MAX_CONNECTIONS: usize = 512;
const MAX_BODY: usize = 256 * 1024;
/// For a whole connection, which carries one request.
const DEADLINE: Duration = Duration::from_secs(20);

pub fn operations() -> Router<Arc<Proxy>> {
    Router::new()
        .route("/health", get(health))
        .route("/ready", get(ready))
        .route("/metrics", get(metrics))
}

pub fn callbacks() -> Router<Arc<Proxy>> {
    Router::new().route("/ciba", post(ciba)).layer(DefaultBodyLimit::max(MAX_BODY))
}

pub async fn serve(
    listener: TcpListener,
    routes: Router<Arc<Proxy>>,
    proxy: Arc<Proxy>,
    tls: bool,
) {
    let service = TowerToHyperService::new(routes.with_state(proxy.clone()));
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(permit) = permits.clone().acquire_owned().await {
        let (socket, _) = accept(&listener).await;
        let (service, setup) = (service.clone(), proxy.setup());
        tokio::spawn(timeout(DEADLINE, async move {
            let _permit = permit;
            let stream: Stream = match tls {
                true => Box::new(setup.tls.as_ref()?.https.accept(socket).await.ok()?),
                false => Box::new(socket),
            };
            let mut server = http1::Builder::new();
            server.keep_alive(false).serve_connection(TokioIo::new(stream), service).await.ok()
        }));
    }
}

async fn health(State(proxy): State<Arc<Proxy>>) -> (StatusCode, &'static str) {
    match proxy.clients.is_draining() {
        true => (StatusCode::SERVICE_UNAVAILABLE, "draining\n"),
        false => (StatusCode::OK, "ok\n"),
    }
}

/// The issuer is left out: sessions with a live token do without it.
async fn ready(State(proxy): State<Arc<Proxy>>) -> (StatusCode, &'static str) {
    for pool in proxy.setup().pools() {
        if !pool.is_ready().await {
            return (StatusCode::SERVICE_UNAVAILABLE, "the database is unavailable\n");
        }
    }
    health(State(proxy)).await
}

async fn metrics(State(proxy): State<Arc<Proxy>>) -> impl IntoResponse {
    let format = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    ([(CONTENT_TYPE, format)], metrics::render(&proxy))
}

async fn ciba(State(proxy): State<Arc<Proxy>>, headers: HeaderMap, body: Bytes) -> StatusCode {
    let authorization = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok());
    let bearer = (authorization.and_then(|value| value.split_once(' ')))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("Bearer"));
    match (bearer, serde_json::from_slice(&body)) {
        (Some(_), Err(_)) => StatusCode::BAD_REQUEST,
        (Some((_, token)), Ok(message)) => match proxy.mailboxes.deliver(token.trim(), message) {
            true => StatusCode::NO_CONTENT,
            false => StatusCode::UNAUTHORIZED,
        },
        (None, _) => StatusCode::UNAUTHORIZED,
    }
}
