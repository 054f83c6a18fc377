//! A private P-256 key that signs JWTs.

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING as ES256, EcdsaKeyPair, KeyPair};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rustls_pki_types::PrivateKeyDer;
use rustls_pki_types::pem::PemObject;
use serde_json::{Value, json};

use crate::crypto::encode;
use crate::jwk::PublicKey;
use crate::secret::Secret;

pub struct SigningKey {
    pair: EcdsaKeyPair,
    public: PublicKey,
    thumbprint: String,
}

impl SigningKey {
    pub fn generate() -> Self {
        Self::new(EcdsaKeyPair::generate(&ES256).expect("P-256 keys can be generated"))
    }

    pub fn from_pem(pem: &str) -> Result<Self, &'static str> {
        PrivateKeyDer::from_pem_slice(pem.trim_start_matches('\u{feff}').as_bytes())
            .ok()
            .and_then(|der| EcdsaKeyPair::from_private_key_der(&ES256, der.secret_der()).ok())
            .map(Self::new)
            .ok_or("it is not a P-256 private key in PEM form; `pg-deputy keygen PATH` makes one")
    }

    /// PKCS#8.
    pub fn to_pem(&self) -> Secret {
        let der = self.pair.to_pkcs8v1().expect("a valid key can be written");
        let lines: Vec<_> = der.as_ref().chunks(48).map(|line| STANDARD.encode(line)).collect();
        let body = lines.join("\n");
        Secret::new(format!("-----BEGIN PRIVATE KEY-----\n{body}\n-----END PRIVATE KEY-----\n"))
    }

    pub fn public(&self) -> &PublicKey {
        &self.public
    }

    pub fn thumbprint(&self) -> &str {
        &self.thumbprint
    }

    /// A compact JWS. `header` is a JSON object, and gains `alg`.
    pub fn sign(&self, mut header: Value, claims: &Value) -> String {
        header["alg"] = json!("ES256");
        let signed_part = format!("{}.{}", encode(header.to_string()), encode(claims.to_string()));
        let signature = self
            .pair
            .sign(&SystemRandom::new(), signed_part.as_bytes())
            .expect("a valid key can sign");
        format!("{signed_part}.{}", encode(signature))
    }

    fn new(pair: EcdsaKeyPair) -> Self {
        let public = PublicKey::P256(pair.public_key().as_ref().to_vec());
        Self { thumbprint: public.thumbprint(), public, pair }
    }
}
