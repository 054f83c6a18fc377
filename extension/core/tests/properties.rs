//! Seeded properties of the parsers and formats.
#![cfg(test)]

use std::sync::LazyLock;

use pg_deputy_core::channel::{Approval, Attach, Channel};
use pg_deputy_core::jwk::KeySet;
use pg_deputy_core::key::SigningKey;
use pg_deputy_core::proof::{self, Request};
use pg_deputy_core::reason::Reason;
use pg_deputy_core::secret::{Secret, redact_jwts};
use pg_deputy_core::settings::{self, Settings};
use pg_deputy_core::token::{Trust, UnverifiedToken};
use pg_deputy_core::{crypto, endpoint, summary};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

const NOW: f64 = 1_800_000_000.0;
const REQUEST: Request = Request {
    method: proof::ATTACH,
    target: "postgresql:///shop",
    nonce: Some("n"),
    token_hash: None,
};

static KEY: LazyLock<SigningKey> = LazyLock::new(SigningKey::generate);

fn claims() -> Value {
    json!({ "iss": "https://i.example", "aud": "db", "sub": "alice", "exp": NOW + 1.0 })
}

fn subject(token: &str) -> Result<String, Reason> {
    let keys =
        KeySet::parse(json!({ "keys": [KEY.public().to_jwk()] }).to_string().as_bytes()).unwrap();
    let trust =
        Trust { issuer: "https://i.example", audience: "db", subject_claim: "sub", keys: &keys };
    let verified = UnverifiedToken::parse(token).and_then(|token| token.verify(&trust, NOW));
    verified.map(|token| token.subject().into()).map_err(|refusal| refusal.reason)
}

fn any_json() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        any::<f64>().prop_map(Value::from),
        ".{0,8}".prop_map(Value::from),
    ];
    leaf.prop_recursive(3, 12, 3, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            prop::collection::vec(("sub|act|jkt|kty|crv|x|n|e", inner), 0..3)
                .prop_map(Value::from_iter),
        ]
    })
}

fn replace_char(text: &str, at: prop::sample::Index, with: char) -> String {
    let at = at.index(text.len());
    format!("{}{with}{}", &text[..at], &text[at + 1..])
}

fn channel() -> Channel {
    Channel::new(&Secret::new("secret"), "nonce")
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(9449), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_change_to_a_token_or_a_proof_refuses_it(at: prop::sample::Index, with in "[A-Za-z0-9_.=é-]") {
        let with = with.chars().next().unwrap();
        let token = KEY.sign(json!({}), &claims());
        let changed = replace_char(&token, at, with);
        prop_assert_eq!(subject(&changed).is_ok(), changed == token);
        let proof = REQUEST.sign(&KEY, NOW);
        let changed = replace_char(&proof, at, with);
        prop_assert_eq!(REQUEST.verify(&changed, NOW).is_ok(), changed == proof);
    }

    #[test]
    fn a_signed_claim_of_any_type_never_changes_who_the_user_is(name in "iss|aud|exp|nbf|iat|jti|scope|scp|act|cnf", value in any_json()) {
        let mut claims = claims();
        claims[&name] = value;
        match subject(&KEY.sign(json!({}), &claims)) {
            Ok(subject) => prop_assert!(subject == "alice" && name != "iss" && name != "aud"),
            Err(reason) => prop_assert_eq!(reason.sqlstate(), "28000"),
        }
    }

    #[test]
    fn a_key_set_keeps_its_good_key_among_any_junk(junk in prop::collection::vec(any_json(), 0..6), at: prop::sample::Index) {
        let mut entries = junk;
        entries.insert(at.index(entries.len() + 1), KEY.public().to_jwk());
        let keys = KeySet::parse(json!({ "keys": entries }).to_string().as_bytes()).unwrap();
        prop_assert_eq!(keys.to_json(), json!({ "keys": [KEY.public().to_jwk()] }));
    }

    #[test]
    fn a_channel_takes_each_message_once_and_none_after_a_later_one(
        texts in prop::collection::vec(".{0,20}", 5),
        deliveries in prop::collection::vec(0..6_usize, 0..20),
    ) {
        let attach = Attach {
            token: &texts[0], may_request: &texts[1], startup_settings: texts[2].as_bytes(), session_settings: texts[3].as_bytes(),
            proof: &texts[4], approvals: texts.iter().map(|token| Approval { token, digest: "d" }).collect(),
        };
        let (mut sender, mut receiver, mut newest) = (channel(), channel(), None);
        let mut messages = vec![Vec::new(); 6];
        for message in &mut messages {
            sender.seal(&attach, &crypto::sha256(attach.token.as_bytes()), message);
        }
        for number in deliveries {
            let received = receiver.receive(&messages[number]);
            prop_assert_eq!(received.is_ok_and(|received| received.attach == attach), Some(number) > newest);
            newest = newest.max(Some(number));
        }
    }

    #[test]
    fn a_channel_refuses_what_its_secret_did_not_make(message: Vec<u8>) {
        prop_assert_eq!(channel().receive(&message).err().map(|refusal| refusal.reason), Some(Reason::ChannelMessage));
    }

    #[test]
    fn settings_survive_both_of_their_forms(pairs in prop::collection::btree_map("[a-z_.]{1,8}", "[^\0]{0,8}", 0..4)) {
        let settings: Settings = pairs.iter().map(|(name, value)| (name.clone(), value.clone().into())).collect();
        prop_assert_eq!(settings::decode(&settings::encode(&settings)), Some(settings.clone()));
        let escape = |value: &str| value.chars().flat_map(|c| ['\\', c]).collect::<String>();
        let options: String = pairs.iter().map(|(name, value)| format!(" -c {name}={}", escape(value))).collect();
        prop_assert_eq!(settings::parse_options(options.as_bytes()), Ok(settings));
    }

    #[test]
    fn a_quoted_value_is_one_visible_word_that_no_other_value_shares(a in "(?s).{0,12}", b in "[\"\\\\\n\u{202e}\u{2028}\u{200b} ,a]{0,6}") {
        for text in [&a, &b] {
            let quoted = summary::quote(text);
            let hides = |c: char| c.is_control() || "\u{202e}\u{2028}\u{200b}".contains(c);
            prop_assert!(!quoted.contains(hides) && !quoted.contains("  "));
            let bare = quoted.trim_start_matches("text:").replace("\\\\", "").replace("\\\"", "");
            let is_one_word = !bare.contains([' ', ',', '"']) || (bare.matches('"').count() == 2 && bare.starts_with('"') && bare.ends_with('"'));
            prop_assert!(is_one_word);
        }
        prop_assert_eq!(summary::quote(&a) == summary::quote(&b), a == b);
    }

    #[test]
    fn a_token_is_redacted_wherever_it_stands_and_however_it_was_cut(before in "[ -~]{0,9}[ '=\"]", after in "['\" ,][ -~]{0,9}", length in 24..200_usize) {
        let token = KEY.sign(json!({ "typ": "at+jwt" }), &claims());
        let redacted = redact_jwts(format!("{before}{}{after}", &token[..length]).as_bytes());
        prop_assert_eq!(redacted, Some(format!("{before}[redacted]{after}").into_bytes()));
        prop_assert_eq!(redact_jwts(format!("{before}{after}").as_bytes()), None);
    }
}

#[test]
fn a_key_file_works_however_it_was_saved() {
    let pem = KEY.to_pem();
    for saved in [pem.expose().into(), format!("\u{feff}{}", pem.expose().replace('\n', "\r\n"))] {
        assert_eq!(SigningKey::from_pem(&saved).unwrap().thumbprint(), KEY.thumbprint());
    }
    assert!(SigningKey::from_pem("not a key").is_err());
}

#[test]
fn plain_http_is_only_for_loopback() {
    for url in ["https://idp.example", "http://127.0.0.1:8", "http://[::1]", "http://localhost/x"] {
        assert!(endpoint::parse(url).is_ok(), "{url}");
    }
    for url in [
        "http://idp.example",
        "http://127.0.0.1.example",
        "http://127.0.0.1@idp.example",
        "file:///keys",
        "idp",
    ] {
        assert!(endpoint::parse(url).is_err(), "{url}");
    }
}

#[test]
fn deep_nesting_is_refused_and_overflows_nothing() {
    let deep = format!("{}1{}", "{\"act\":".repeat(5000), "}".repeat(5000));
    assert_eq!(subject(&format!("e30.{}.AA", crypto::encode(deep))), Err(Reason::TokenMalformed));
}

#[test]
fn text_that_runs_right_to_left_starts_with_a_label_that_does_not() {
    assert_eq!(summary::quote("שולם"), "text:\"שולם\"");
}
