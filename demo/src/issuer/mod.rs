//! A small OAuth server for development and tests. It keeps everything in memory, asks for no
//! password, and so listens only on loopback.

mod approvals;
mod authorize;
mod behaviour;
mod ciba;
mod clients;
mod control;
mod dpop;
mod protocol;
mod token;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, anyhow};
use axum::extract::State;
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use pg_deputy_core::approval::DETAILS_TYPE;
use pg_deputy_core::crypto::random_id;
use pg_deputy_core::jws::Object;
use pg_deputy_core::key::SigningKey;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::Mutex;

pub use self::token::{ACCESS_TOKEN, EXCHANGE};

#[derive(clap::Args)]
pub struct Options {
    /// The port on 127.0.0.1; 0 takes a free one
    #[arg(long, default_value_t = 0)]
    port: u16,
    /// The signing key, from `pg-deputy keygen` [default: a new one]
    #[arg(long, value_name = "PEM")]
    key: Option<PathBuf>,
    /// A JSON array of clients, beside chat-app (whose secret is chat-app-secret)
    #[arg(long, value_name = "FILE")]
    clients: Option<PathBuf>,
    /// Serve /control, through which tests mint tokens, answer for users and cause faults
    #[arg(long)]
    control: bool,
}

/// Prints the issuer's URL once it listens, and serves until the process ends.
pub async fn serve(options: Options) -> anyhow::Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, options.port))
        .await
        .with_context(|| format!("cannot listen on port {}", options.port))?;
    let url = format!("http://{}", listener.local_addr()?);
    let issuer = Arc::new(Mutex::new(Issuer::new(url.clone(), &options)?));

    let mut routes = Router::new()
        .route("/.well-known/openid-configuration", get(discovery))
        .route("/.well-known/oauth-authorization-server", get(discovery))
        .route("/jwks", get(jwks))
        .route("/authorize", get(authorize::page).post(authorize::sign_in))
        .route("/token", post(token::grant))
        .route("/backchannel", post(ciba::request))
        .merge(approvals::routes(&issuer))
        .layer(middleware::from_fn_with_state(issuer.clone(), behaviour::misbehave));
    if options.control {
        routes = routes.nest("/control", control::routes());
    }
    println!("{url}");
    Ok(axum::serve(listener, routes.with_state(issuer)).await?)
}

type Shared = Arc<Mutex<Issuer>>;

struct Issuer {
    url: String,
    /// Signs new tokens. A key's thumbprint is its `kid`.
    key: SigningKey,
    published: Vec<Value>,
    clients: HashMap<String, clients::Client>,
    nonce: String,
    used_ids: dpop::UsedIds,
    codes: HashMap<String, authorize::Code>,
    sessions: HashMap<String, authorize::Session>,
    opaque_tokens: HashMap<String, Object>,
    requests: HashMap<String, ciba::Request>,
    behaviour: behaviour::Behaviour,
    counts: BTreeMap<&'static str, u64>,
    recent_calls: VecDeque<Value>,
    http: reqwest::Client,
}

impl Issuer {
    fn new(url: String, options: &Options) -> anyhow::Result<Self> {
        let read = |path: &PathBuf| {
            std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
        };
        let key = match &options.key {
            Some(path) => {
                SigningKey::from_pem(&read(path)?).map_err(|why| anyhow!("--key: {why}"))?
            }
            None => SigningKey::generate(),
        };
        let mut issuer = Self {
            url,
            published: vec![public_jwk(&key)],
            key,
            clients: HashMap::new(),
            nonce: random_id(),
            used_ids: dpop::UsedIds::default(),
            codes: HashMap::new(),
            sessions: HashMap::new(),
            opaque_tokens: HashMap::new(),
            requests: HashMap::new(),
            behaviour: behaviour::Behaviour::default(),
            counts: BTreeMap::new(),
            recent_calls: VecDeque::new(),
            http: crate::loopback_client()?,
        };
        let mut clients = vec![clients::Client::chat_app()];
        if let Some(path) = &options.clients {
            clients.extend(serde_json::from_str::<Vec<_>>(&read(path)?).context("--clients")?);
        }
        for client in clients {
            issuer.register(client).map_err(|error| anyhow!("--clients: {}", error.description))?;
        }
        Ok(issuer)
    }

    fn count(&mut self, event: &'static str) {
        *self.counts.entry(event).or_default() += 1;
    }

    fn jwks(&self) -> Value {
        json!({ "keys": self.published })
    }
}

fn public_jwk(key: &SigningKey) -> Value {
    let mut jwk = key.public().to_jwk();
    jwk["kid"] = json!(key.thumbprint());
    jwk["use"] = json!("sig");
    jwk["alg"] = json!("ES256");
    jwk
}

async fn discovery(State(issuer): State<Shared>) -> Json<Value> {
    let issuer = issuer.lock().await;
    let url = &issuer.url;
    let details_types = issuer.behaviour.authorization_details.then_some(DETAILS_TYPE);
    Json(json!({
        "issuer": url,
        "jwks_uri": format!("{url}/jwks"),
        "authorization_endpoint": format!("{url}/authorize"),
        "token_endpoint": format!("{url}/token"),
        "backchannel_authentication_endpoint": format!("{url}/backchannel"),
        "response_types_supported": ["code"],
        "subject_types_supported": ["public"],
        "code_challenge_methods_supported": ["S256"],
        "authorization_response_iss_parameter_supported": true,
        "grant_types_supported":
            ["authorization_code", "client_credentials", token::EXCHANGE, ciba::GRANT],
        "token_endpoint_auth_methods_supported":
            ["client_secret_basic", "client_secret_post", "private_key_jwt"],
        "token_endpoint_auth_signing_alg_values_supported": ["ES256", "RS256", "PS256", "EdDSA"],
        "id_token_signing_alg_values_supported": ["ES256"],
        "dpop_signing_alg_values_supported": ["ES256", "RS256", "PS256", "EdDSA"],
        "backchannel_token_delivery_modes_supported": ["poll", "ping", "push"],
        "authorization_details_types_supported": details_types.as_slice(),
    }))
}

async fn jwks(State(issuer): State<Shared>) -> Json<Value> {
    Json(issuer.lock().await.jwks())
}
