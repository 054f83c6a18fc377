//! Client-Initiated Backchannel Authentication in poll, ping and push modes, with RFC 9396.

use axum::Form;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::Response;
use pg_deputy_core::Time;
use pg_deputy_core::approval::DETAILS_TYPE;
use pg_deputy_core::crypto::{encode, random_id, sha256};
use pg_deputy_core::scope::Scopes;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::clients::{Client, Delivery};
use super::protocol::{Error, Params, error, require};
use super::token::{DEFAULT_AUDIENCE, without_nulls};
use super::{Issuer, Shared};
use crate::now;

pub const GRANT: &str = "urn:openid:params:grant-type:ciba";

/// How long an expired request is kept, so that a late poll learns why it failed.
const KEPT_AFTER_EXPIRY: Time = 600.0;

pub struct Request {
    client: Client,
    subject: String,
    params: Params,
    details: Value,
    /// The key that was proved with the request. Only push, which has no later proof, uses it.
    holder: Option<String>,
    made_at: Time,
    expires_at: Time,
    answer: Option<Answer>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Approve,
    Deny,
}

pub async fn request(
    State(issuer): State<Shared>,
    headers: HeaderMap,
    Form(params): Form<Params>,
) -> Response {
    let mut issuer = issuer.lock().await;
    let result = issuer.open_request(&headers, params);
    issuer.respond(result)
}

impl Issuer {
    fn open_request(&mut self, headers: &HeaderMap, params: Params) -> Result<Value, Error> {
        let client = self.authenticate("/backchannel", headers, &params)?;
        let holder = self.proven_key("/backchannel", headers)?;
        let scopes = Scopes::parse(params.required("scope")?);
        require(scopes.contains("openid"), "invalid_scope", "scope must include openid")?;
        if client.delivery != Delivery::Poll {
            params.required("client_notification_token")?;
        }
        let asked_for = params.get("requested_expiry").map(str::parse::<u32>).transpose();
        let lifetime = asked_for
            .map_err(|_| error("invalid_request", "requested_expiry must be whole seconds"))?
            .unwrap_or(u32::MAX)
            .min(self.behaviour.request_lifetime);
        let details = params.get("authorization_details");
        let details = details.filter(|_| self.behaviour.authorization_details).map(parse_details);
        let request = Request {
            client,
            subject: params.required("login_hint")?.into(),
            details: details.transpose()?.unwrap_or_default(),
            holder: holder.or(params.get("dpop_jkt").map(Into::into)),
            params,
            made_at: now(),
            expires_at: now() + Time::from(lifetime),
            answer: None,
        };

        let id = random_id();
        self.count("backchannel");
        self.requests.retain(|_, request| request.expires_at + KEPT_AFTER_EXPIRY > now());
        self.requests.insert(id.clone(), request);
        if let Some(answer) = self.behaviour.auto_answer {
            self.answer(&id, None, answer)?;
        }
        let interval = &self.behaviour.interval;
        Ok(without_nulls(
            json!({ "auth_req_id": id, "expires_in": lifetime, "interval": interval }),
        ))
    }

    pub fn poll(
        &mut self,
        client: &Client,
        params: &Params,
        holder: Option<&str>,
    ) -> Result<Value, Error> {
        self.count("polls");
        require(client.delivery != Delivery::Push, "unauthorized_client", "wait for the push")?;
        let id = params.required("auth_req_id")?;
        let request = self
            .requests
            .get(id)
            .filter(|request| request.client.client_id == client.client_id)
            .ok_or_else(|| error("invalid_grant", "the auth_req_id is unknown or used"))?;
        require(request.expires_at > now(), "expired_token", "the user did not answer in time")?;
        if let Some(fewer) = self.behaviour.slow_down.checked_sub(1) {
            self.behaviour.slow_down = fewer;
            return Err(error("slow_down", "poll 5 seconds less often"));
        }
        require(request.answer.is_some(), "authorization_pending", "the user has not answered")?;
        let outcome = self.outcome(id, request, holder);
        self.requests.remove(id);
        outcome
    }

    /// The requests that await `user`, or anyone, oldest first.
    pub fn pending(&self, user: Option<&str>) -> Vec<Value> {
        let mut pending: Vec<_> = self.requests.iter().filter(|(_, r)| r.awaits(user)).collect();
        pending.sort_by(|(_, a), (_, b)| a.made_at.total_cmp(&b.made_at));
        pending.into_iter().map(|(id, request)| request.describe(id)).collect()
    }

    /// Records the answer of `user`, or with `None` of whoever was asked, and tells the client.
    pub fn answer(&mut self, id: &str, user: Option<&str>, answer: Answer) -> Result<(), Error> {
        let request = self.requests.get_mut(id).filter(|request| request.awaits(user));
        request.ok_or_else(not_pending)?.answer = Some(answer);
        let request = &self.requests[id];
        let mut body = match request.client.delivery {
            Delivery::Poll => return Ok(()),
            Delivery::Ping => json!({}),
            Delivery::Push => self
                .outcome(id, request, request.holder.as_deref())
                .unwrap_or_else(|error| error.to_json()),
        };
        body["auth_req_id"] = json!(id);
        let notification = self
            .http
            .post(request.client.notification_endpoint.as_deref().unwrap_or_default())
            .bearer_auth(request.params.required("client_notification_token")?)
            .json(&body);
        tokio::spawn(async move {
            if let Err(error) = notification.send().await.and_then(|r| r.error_for_status()) {
                eprintln!("cannot notify the client: {error}");
            }
        });
        Ok(())
    }

    fn outcome(&self, id: &str, request: &Request, holder: Option<&str>) -> Result<Value, Error> {
        require(request.answer == Some(Answer::Approve), "access_denied", "the user said no")?;
        let (subject, client) = (&request.subject, &request.client.client_id);
        let mut claims = self.claims(subject, client, self.behaviour.step_up_lifetime, holder);
        let audience = self.behaviour.step_up_audience.as_deref().map(Value::from);
        claims["aud"] = audience.or(request.params.audience()).unwrap_or(json!(DEFAULT_AUDIENCE));
        claims["scope"] = json!(request.params.get("scope"));
        claims["authorization_details"] = request.details.clone();
        let mut response = self.token_response(self.behaviour.distort(claims));
        let hash = sha256(response["access_token"].as_str().unwrap_or_default().as_bytes());
        let binding = json!({
            "at_hash": encode(&hash[..16]),
            "urn:openid:params:jwt:claim:auth_req_id": id,
        });
        response["id_token"] = json!(self.id_token(subject, client, binding));
        Ok(response)
    }
}

impl Request {
    fn awaits(&self, user: Option<&str>) -> bool {
        self.answer.is_none()
            && self.expires_at > now()
            && user.is_none_or(|user| user == self.subject)
    }

    fn describe(&self, id: &str) -> Value {
        json!({
            "auth_req_id": id,
            "subject": self.subject,
            "client_id": self.client.client_id,
            "scope": self.params.get("scope"),
            "binding_message": self.params.get("binding_message"),
            "authorization_details": self.details,
            "expires_at": self.expires_at,
        })
    }
}

/// The same for another user's request as for none, so that ids cannot be probed.
pub fn not_pending() -> Error {
    error("not_found", "no such request awaits your answer")
}

fn parse_details(text: &str) -> Result<Value, Error> {
    serde_json::from_str::<Vec<Value>>(text)
        .ok()
        .filter(|entries| entries.iter().all(|entry| entry["type"] == DETAILS_TYPE))
        .map(Value::Array)
        .ok_or_else(|| {
            error("invalid_authorization_details", format!("send an array of {DETAILS_TYPE}"))
        })
}
