//! Whether the issuer offers what the config needs of it.

use pg_deputy_core::jwk::KeySet;
use pg_deputy_core::jws::texts;

use super::Findings;
use super::Severity::{Error, Warning};
use crate::agent::Credential;
use crate::config::CibaMode;
use crate::issuer::{CIBA_ENDPOINT, TOKEN_ENDPOINT};
use crate::setup::Setup;

pub(super) async fn check(setup: &Setup, findings: &mut Findings) {
    let (issuer, url) = (&setup.issuer, &setup.issuer.config.url.0);
    let metadata = match issuer.metadata().await {
        Ok(metadata) => metadata,
        Err(problem) => {
            let remedy = "check issuer.url, and issuer.ca_file for a private CA";
            return findings.add(Error, "issuer_unreachable", url, problem, remedy);
        }
    };
    let needs_ciba = setup.agents.values().any(|agent| !agent.may_request.is_empty());
    for endpoint in [TOKEN_ENDPOINT].into_iter().chain(needs_ciba.then_some(CIBA_ENDPOINT)) {
        if let Err(problem) = metadata.endpoint(endpoint) {
            let remedy = "turn it on at the issuer; only agents with may_request need CIBA";
            findings.add(Error, "issuer_endpoint", endpoint, problem, remedy);
        }
    }
    let keys = issuer.get("jwks_uri").await.and_then(|json| Ok(KeySet::parse(&json)?));
    if let Err(problem) =
        keys.and_then(|k| (!k.is_empty()).then_some(()).ok_or("none can verify a token".into()))
    {
        let remedy = "have the issuer publish its signing keys, or give trust_issuer a jwks";
        findings.add(
            Warning,
            "issuer_keys",
            url,
            format!("the issuer's keys are of no use: {problem}"),
            remedy,
        );
    }

    let mut needs = vec![
        ("grant_types_supported", "urn:ietf:params:oauth:grant-type:token-exchange"),
        ("dpop_signing_alg_values_supported", "ES256"),
    ];
    needs.extend(setup.agents.values().map(|agent| {
        let method = match agent.credential {
            Credential::Basic(_) => "client_secret_basic",
            Credential::Post(_) => "client_secret_post",
            Credential::PrivateKeyJwt { .. } => "private_key_jwt",
        };
        ("token_endpoint_auth_methods_supported", method)
    }));
    let mode = match issuer.config.ciba_mode {
        CibaMode::Poll => "poll",
        CibaMode::Ping => "ping",
        CibaMode::Push => "push",
    };
    needs.extend(needs_ciba.then_some(("backchannel_token_delivery_modes_supported", mode)));
    // Issuers leave out lists for things that they do support.
    for (list, needed) in needs.into_iter().filter(|(list, _)| metadata.0.contains_key(*list)) {
        if !texts(&metadata.0, list).any(|offered| offered == needed) {
            let problem = format!("the issuer's {list} lacks {needed}");
            findings.add(
                Warning,
                "issuer_feature",
                needed,
                problem,
                "turn it on, or choose another in the config",
            );
        }
    }
}
