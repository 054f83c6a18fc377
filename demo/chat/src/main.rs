//! The demo shop's support chat: an agent that reaches the database only through pg-deputy-mcp, and
//! a page where the user approves its changes. It decides nothing about who may do what.

mod conversation;
mod dpop;
mod login;
mod mcp;
mod model;
mod script;
mod session;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::{Method, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::{get, post};
use clap::Parser;
use pg_deputy_core::endpoint::{self, issuer_name};
use pg_deputy_core::key::SigningKey;
use pg_deputy_core::secret::Secret;
use pg_deputy_support::config::{SecretSource, read_file};
use pg_deputy_support::{issuer, webhook};
use tokio::net::TcpListener;
use url::Url;

use crate::dpop::Prover;
use crate::model::Model;
use crate::session::Sessions;

/// A tool call lasts as long as a person takes to answer.
const CALL_TIMEOUT: Duration = Duration::from_secs(600);

const PAGE: [(&str, &str, &str); 7] = [
    ("/", "text/html; charset=utf-8", include_str!("../page/index.html")),
    ("/style.css", "text/css", include_str!("../page/style.css")),
    ("/app.js", "text/javascript", include_str!("../page/app.js")),
    ("/approval.js", "text/javascript", include_str!("../page/approval.js")),
    ("/attacks.js", "text/javascript", include_str!("../page/attacks.js")),
    ("/dom.js", "text/javascript", include_str!("../page/dom.js")),
    ("/trace.js", "text/javascript", include_str!("../page/trace.js")),
];

/// The demo shop's support chat
#[derive(Parser)]
#[command(version, after_help = ENVIRONMENT)]
struct Options {
    /// A loopback address
    #[arg(long, default_value = "127.0.0.1:8080")]
    listen: SocketAddr,
    /// The development issuer's URL
    #[arg(long, value_parser = endpoint::parse)]
    issuer: Url,
    /// The chat's client id at the issuer
    #[arg(long)]
    client_id: String,
    /// The agent's key, as in the proxy's config
    #[arg(long)]
    key: PathBuf,
    /// The URL of pg-deputy-mcp
    #[arg(long, value_parser = endpoint::parse)]
    mcp: Url,
}

const ENVIRONMENT: &str = "Environment:
  CHAT_CLIENT_SECRET   The client's secret at the issuer
  CHAT_WEBHOOK_SECRET  The secret of the proxy's webhook, which must post to /webhook
  OPENAI_MODEL         A model to drive the tools; without one a script does
  OPENAI_BASE_URL      Its OpenAI-compatible endpoint, such as http://127.0.0.1:11434/v1
  OPENAI_API_KEY       That endpoint's key, if it needs one";

struct App {
    options: Options,
    origin: String,
    authorization_endpoint: Url,
    token_endpoint: Url,
    client_secret: Secret,
    webhook_key: webhook::Key,
    prover: Prover,
    model: Option<Model>,
    sessions: Sessions,
}

/// A status, and a sentence for the person at the page.
type Problem = (StatusCode, String);

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let Err(error) = serve(Options::parse()).await else { return ExitCode::SUCCESS };
    eprintln!("pg-deputy-chat: {error}");
    ExitCode::FAILURE
}

async fn serve(options: Options) -> Result<(), String> {
    let listen = options.listen;
    if !listen.ip().is_loopback() {
        return Err("this demo has no TLS, so --listen must be a loopback address".into());
    }
    let key =
        SigningKey::from_pem(&read_file(&options.key)?).map_err(|why| format!("--key: {why}"))?;
    let http = issuer::http_client(None, CALL_TIMEOUT)?;
    let metadata = issuer::discover(&http, &options.issuer).await?;
    let listener =
        TcpListener::bind(listen).await.and_then(|bound| Ok((bound.local_addr()?, bound)));
    let (address, listener) =
        listener.map_err(|error| format!("cannot listen on {listen}: {error}"))?;
    let app = Arc::new(App {
        options,
        origin: endpoint::parse(&format!("http://{address}"))?.origin().ascii_serialization(),
        authorization_endpoint: metadata.endpoint("authorization_endpoint")?,
        token_endpoint: metadata.endpoint("token_endpoint")?,
        client_secret: environment("CHAT_CLIENT_SECRET")?,
        webhook_key: webhook::Key::new(&environment("CHAT_WEBHOOK_SECRET")?)?,
        prover: Prover::new(http, key),
        model: model()?,
        sessions: Sessions::default(),
    });
    let page = PAGE.into_iter().fold(Router::new(), |router, (path, kind, text)| {
        router.route(path, get(([(header::CONTENT_TYPE, kind)], text)))
    });
    let router = page
        .route("/login", get(login::begin))
        .route("/callback", get(login::finish))
        .route("/logout", post(login::sign_out))
        .route("/api/session", get(conversation::session))
        .route("/api/events", get(conversation::events))
        .route("/api/message", post(conversation::message))
        .route("/api/sql", post(conversation::sql))
        .route("/api/stop", post(conversation::stop))
        .layer(middleware::from_fn_with_state(app.clone(), guard))
        .route("/webhook", post(conversation::webhook));
    println!("The support chat is at {}", app.origin);
    axum::serve(listener, router.with_state(app)).await.map_err(|error| error.to_string())
}

/// Keeps other sites from posting as the user, and from framing the Approve button.
async fn guard(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let sent = request.headers().clone();
    let has = |name, value: &str| sent.get(name).is_some_and(|sent| sent == value);
    if request.method() != Method::GET && !has(header::ORIGIN, &app.origin) {
        return (StatusCode::FORBIDDEN, "Only the chat's own page may post here.").into_response();
    }
    // Under another name, such as localhost, the cookies of a sign-in would be lost.
    if !has(header::HOST, app.origin.trim_start_matches("http://")) {
        return Redirect::to(&app.origin).into_response();
    }
    let policy = format!(
        "default-src 'self'; img-src data:; connect-src 'self' {}; frame-ancestors 'none'",
        app.options.issuer.origin().ascii_serialization()
    );
    let headers =
        [(header::CONTENT_SECURITY_POLICY, policy), (header::CACHE_CONTROL, "no-store".into())];
    (headers, next.run(request).await).into_response()
}

impl App {
    fn issuer(&self) -> &str {
        issuer_name(self.options.issuer.as_str())
    }
}

fn model() -> Result<Option<Model>, String> {
    let Ok(name) = environment("OPENAI_MODEL") else { return Ok(None) };
    let base_url = environment("OPENAI_BASE_URL").and_then(|url| endpoint::parse(url.expose()));
    Ok(Some(Model {
        base_url: base_url.map_err(|why| format!("OPENAI_MODEL needs OPENAI_BASE_URL: {why}"))?,
        name: name.expose().into(),
        api_key: environment("OPENAI_API_KEY").ok(),
    }))
}

fn environment(name: &str) -> Result<Secret, String> {
    SecretSource::Env { env: name.into() }.read(Path::new(""))
}
