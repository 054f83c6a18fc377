//! The OAuth client: discovery, client authentication and DPoP, under each kind of request.

mod cache;
mod ciba;
mod exchange;
pub mod template;

use std::sync::Mutex;

use pg_deputy_core::jws::{Object, text};
use pg_deputy_core::secret::{REDACTED, Secret, redact_jwts};
use pg_deputy_core::{crypto, proof};
use pg_deputy_support::issuer::{self, Metadata};
use pg_deputy_support::{lock, now};
use reqwest::header::ACCEPT;
use reqwest::{Client, RequestBuilder, StatusCode};
use serde_json::json;
use tokio::sync::OnceCell;
use url::{Url, form_urlencoded};

pub use self::cache::Grants;
pub use self::ciba::{Backchannel, Verdict};
pub use self::exchange::Grant;
use crate::agent::{Agent, Credential};
use crate::config::{self, AudienceParameter, Config};
use crate::failure::{Cause, Failure};

pub const TOKEN_ENDPOINT: &str = "token_endpoint";
pub const CIBA_ENDPOINT: &str = "backchannel_authentication_endpoint";

pub struct Issuer {
    pub config: config::Issuer,
    http: Client,
    metadata: OnceCell<Metadata>,
    /// The last `DPoP-Nonce`.
    nonce: Mutex<Option<String>>,
}

/// Why a request to the issuer gave nothing.
pub enum Error {
    /// The detail is for the log.
    Unavailable(String),
    /// An OAuth error. Both parts are safe to show.
    Refused { code: String, description: String },
}

type Form<'a> = Vec<(&'static str, &'a str)>;

impl Issuer {
    pub fn new(config: &Config) -> Result<Self, String> {
        let ca_file = config.issuer.ca_file.as_ref().map(|path| config.file(path));
        let http = issuer::http_client(ca_file.as_deref(), config.issuer.timeout.0)
            .map_err(|why| config.error(&["issuer", "ca_file"], why))?;
        let is_known = |name: &str| ["code", "agent", "summary"].contains(&name).then(String::new);
        if template::fill(&config.issuer.binding_message, is_known).is_err() {
            let why = "it can hold only {code}, {agent} and {summary}";
            return Err(config.error(&["issuer", "binding_message"], why));
        }
        let (metadata, nonce) = Default::default();
        Ok(Self { config: config.issuer.clone(), http, metadata, nonce })
    }

    /// Fetched once, and again after a reload.
    pub async fn metadata(&self) -> Result<&Metadata, String> {
        self.metadata.get_or_try_init(|| issuer::discover(&self.http, &self.config.url.0)).await
    }

    pub async fn get(&self, endpoint: &str) -> Result<Vec<u8>, String> {
        issuer::get(&self.http, &self.metadata().await?.endpoint(endpoint)?).await
    }

    /// Posts as the agent's client, with a proof of its key, and names the database's audience.
    async fn post(&self, agent: &Agent, endpoint: &str, form: Form<'_>) -> Result<Object, Error> {
        let attempts = async {
            match self.post_once(agent, endpoint, form.clone()).await {
                Err(Error::Refused { code, .. }) if code == "use_dpop_nonce" => {
                    self.post_once(agent, endpoint, form).await
                }
                outcome => outcome,
            }
        };
        let limit = self.config.timeout.0;
        let outcome = tokio::time::timeout(limit, attempts).await;
        outcome.unwrap_or_else(|_| Err(Error::Unavailable(format!("no answer within {limit:?}"))))
    }

    async fn post_once(
        &self,
        agent: &Agent,
        endpoint: &str,
        form: Form<'_>,
    ) -> Result<Object, Error> {
        let metadata = self.metadata().await?;
        let request = self.request(agent, metadata, metadata.endpoint(endpoint)?, form.clone());
        let response = request.send().await.map_err(|error| issuer::describe(&error))?;
        if let Some(nonce) = response.headers().get("dpop-nonce").and_then(|v| v.to_str().ok()) {
            *lock(&self.nonce) = Some(nonce.into());
        }
        let status = response.status();
        let answer = serde_json::from_slice::<Object>(&issuer::read_body(response).await?).ok();
        let is_refusal = status.is_client_error() && status != StatusCode::TOO_MANY_REQUESTS;
        match answer {
            Some(answer) if status.is_success() => Ok(answer),
            Some(answer) if is_refusal || text(&answer, "error") == Some("slow_down") => {
                let part =
                    |name| without_secrets(text(&answer, name).unwrap_or_default(), &form, agent);
                Err(Error::Refused { code: part("error"), description: part("error_description") })
            }
            _ => Err(format!("its {endpoint} answered {status}, with no OAuth response").into()),
        }
    }

    fn request(&self, agent: &Agent, metadata: &Metadata, url: Url, form: Form) -> RequestBuilder {
        let (nonce, mut target) = (lock(&self.nonce).clone(), url.clone());
        target.set_query(None);
        let (target, nonce) = (target.as_str(), nonce.as_deref());
        let proof = proof::Request { method: "POST", target, nonce, token_hash: None };
        let mut request = (self.http.post(url).header(ACCEPT, "application/json"))
            .header("DPoP", proof.sign(&agent.key, now()));
        let (assertion, client_id) = (client_assertion(agent, metadata), agent.client_id.as_str());
        let mut form: Form = form;
        match self.config.audience_parameter {
            AudienceParameter::Audience => form.push(("audience", &self.config.audience)),
            AudienceParameter::Resource => form.push(("resource", &self.config.audience)),
            AudienceParameter::None => {}
        }
        match &agent.credential {
            Credential::Basic(secret) => {
                // RFC 6749 section 2.3.1.
                let encode =
                    |t: &str| form_urlencoded::byte_serialize(t.as_bytes()).collect::<String>();
                request = request.basic_auth(encode(client_id), Some(encode(secret.expose())));
            }
            Credential::Post(secret) => {
                form.extend([("client_id", client_id), ("client_secret", secret.expose())]);
            }
            Credential::PrivateKeyJwt { .. } => form.extend([
                ("client_id", client_id),
                ("client_assertion_type", "urn:ietf:params:oauth:client-assertion-type:jwt-bearer"),
                ("client_assertion", assertion.as_ref().map_or("", Secret::expose)),
            ]),
        }
        request.form(&form)
    }
}

impl From<String> for Error {
    fn from(detail: String) -> Self {
        Self::Unavailable(detail)
    }
}

impl Error {
    /// `refused` is the cause for an OAuth error, and `remedy` what to do about one.
    fn into_failure(self, refused: Cause, remedy: &str) -> Failure {
        match self {
            Self::Unavailable(error) => {
                tracing::error!(error, "the issuer is unavailable");
                Cause::IssuerUnavailable.because(
                    "the issuer gave no usable answer: try again; the proxy's log says why",
                )
            }
            Self::Refused { code, description } => {
                let remedy = match code.as_str() {
                    "invalid_client" | "unauthorized_client" => {
                        "check the agent's client in the proxy's config and at the issuer"
                    }
                    _ => remedy,
                };
                let said = format!("{code} {description}");
                refused.because(format_args!("the issuer answered {:?}: {remedy}", said.trim()))
            }
        }
    }
}

/// RFC 7523.
fn client_assertion(agent: &Agent, metadata: &Metadata) -> Option<Secret> {
    let Credential::PrivateKeyJwt { key, key_id } = &agent.credential else { return None };
    let (id, now) = (&agent.client_id, now() as i64);
    let claims = json!({
        "iss": id, "sub": id, "aud": metadata.issuer(), "jti": crypto::random_id(),
        "iat": now, "exp": now + 60,
    });
    Some(Secret::new(key.sign(json!({ "typ": "JWT", "kid": key_id }), &claims)))
}

/// An issuer's error may quote what it was sent.
fn without_secrets(text: &str, form: &Form, agent: &Agent) -> String {
    const LONGEST: usize = 300;
    let tokens = form.iter().filter(|(name, _)| name.ends_with("_token") || *name == "auth_req_id");
    let client_secret = match &agent.credential {
        Credential::Basic(secret) | Credential::Post(secret) => Some(secret.expose()),
        Credential::PrivateKeyJwt { .. } => None,
    };
    // Anything shorter is no real secret, and would blot out parts of ordinary words.
    let secrets = tokens.map(|(_, value)| *value).chain(client_secret).filter(|s| s.len() >= 8);
    let text = secrets.fold(text.to_owned(), |text, secret| text.replace(secret, REDACTED));
    let text = redact_jwts(text.as_bytes()).unwrap_or_else(|| text.into_bytes());
    String::from_utf8_lossy(&text).chars().take(LONGEST).collect()
}
