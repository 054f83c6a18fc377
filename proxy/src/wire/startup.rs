//! The first packet of a connection, and the client's answer in an OAUTHBEARER login.

use pg_deputy_core::scope::Scopes;
use pg_deputy_core::secret::Secret;
use pg_deputy_core::settings::{self, Settings};

use super::Fields;
use crate::failure::{Cause, Failure};

/// The longest first packet: Postgres's own limit.
pub const MAX_LEN: usize = 10_000;
pub const PROTOCOL_3_0: i32 = 3 << 16;
pub const PROTOCOL_3_2: i32 = PROTOCOL_3_0 + 2;
pub const CANCEL_REQUEST: i32 = 80_877_102;
pub const SSL_REQUEST: i32 = 80_877_103;
const GSS_REQUEST: i32 = 80_877_104;

pub enum Packet {
    Ssl,
    Gss,
    /// A process id and a secret.
    Cancel(Vec<u8>),
    Startup(Startup),
}

pub struct Startup {
    pub version: i32,
    pub user: String,
    pub database: String,
    /// `deputy.scope`.
    pub narrowed_to: Option<Scopes>,
    pub settings: Settings,
    /// The `_pq_.` options, of which none is supported.
    pub protocol_options: Vec<Vec<u8>>,
}

impl Packet {
    /// `body` follows the length.
    pub fn parse(body: &[u8]) -> Result<Self, Failure> {
        let mut fields = Fields(body);
        match fields.int32().ok_or_else(malformed)? {
            SSL_REQUEST => Ok(Self::Ssl),
            GSS_REQUEST => Ok(Self::Gss),
            CANCEL_REQUEST => Ok(Self::Cancel(fields.0.to_vec())),
            version if version >> 16 == 3 => Startup::parse(version, fields).map(Self::Startup),
            _ => Err(Cause::Unsupported.because("the proxy speaks protocol 3.0 and 3.2: use one")),
        }
    }
}

impl Startup {
    fn parse(version: i32, mut fields: Fields) -> Result<Self, Failure> {
        let (mut named, mut protocol_options) = (Settings::new(), Vec::new());
        while fields.0 != [0] {
            let (name, value) = fields.text().zip(fields.text()).ok_or_else(malformed)?;
            if name.starts_with(b"_pq_.") {
                protocol_options.push(name.to_vec());
            } else {
                let name = str::from_utf8(name).map_err(|_| malformed())?;
                named.insert(name.to_ascii_lowercase(), value.to_vec());
            }
        }
        let text = |value: Vec<u8>| String::from_utf8_lossy(&value).into_owned();
        let user = named.remove("user").map(text).ok_or_else(|| {
            Cause::AgentLoginFailed.because("the client sent no user: send the agent's name")
        })?;
        let database = named.remove("database").map(text).filter(|name| !name.is_empty());
        let is_off = |value: Vec<u8>| matches!(&value[..], b"false" | b"off" | b"no" | b"0");
        if !named.remove("replication").is_none_or(is_off) {
            return Err(Cause::Unsupported.because("agents cannot open replication connections"));
        }
        // As in Postgres, a parameter of its own wins over one in `options`.
        let mut settings = settings::parse_options(&named.remove("options").unwrap_or_default())
            .map_err(|problem| Cause::ProtocolViolation.because(problem))?;
        settings.append(&mut named);
        if settings.contains_key("deputy.token") {
            return Err(Cause::TokenMisplaced.because("at login the token goes in the password"));
        }
        let narrowed_to = settings
            .remove("deputy.scope")
            .map(|list| Scopes::parse(&text(list).replace(',', " ")));
        let database = database.unwrap_or_else(|| user.clone());
        Ok(Self { version, user, database, narrowed_to, settings, protocol_options })
    }
}

/// The token in a SASLInitialResponse for OAUTHBEARER (RFC 7628). A client that has none yet
/// sends an empty one, to learn where to get it.
pub fn bearer_token(body: &[u8]) -> Result<Option<Secret>, Failure> {
    let read = || {
        let mut fields = Fields(body);
        fields.text().filter(|mechanism| mechanism == b"OAUTHBEARER")?;
        fields.int32()?;
        let mut pairs = str::from_utf8(fields.0).ok()?.strip_suffix("\x01\x01")?.split('\x01');
        pairs.next().filter(|header| matches!(*header, "n,," | "y,,"))?;
        let auth = pairs.find_map(|pair| pair.strip_prefix("auth="))?;
        if auth.is_empty() {
            return Some(None);
        }
        let (scheme, token) = auth.split_once(' ')?;
        scheme.eq_ignore_ascii_case("Bearer").then(|| Some(Secret::new(token.trim())))
    };
    read().ok_or_else(|| Cause::ProtocolViolation.because("the OAUTHBEARER message is malformed"))
}

fn malformed() -> Failure {
    Cause::ProtocolViolation.because("the startup packet is malformed: use a Postgres client")
}
