// oidc-provider, set up for pg_deputy, on loopback: node server.js CONFIG.json
// CONFIG holds port, cert, key, jwks, resource and clients.
//
// /device stands in for the user's own device. It authenticates nobody, and is only for tests.

import { randomBytes } from "node:crypto";
import { readFileSync } from "node:fs";
import { createServer } from "node:https";
import { createLocalJWKSet, jwtVerify } from "jose";
import Provider, { errors } from "oidc-provider";
import * as grants from "oidc-provider/lib/helpers/grants.js";

const config = JSON.parse(readFileSync(process.argv[2], "utf8"));
const issuer = `https://127.0.0.1:${config.port}`;
const STANDING_SCOPES = ["orders:read"];
const ACCESS_TOKEN = "urn:ietf:params:oauth:token-type:access_token";
const pending = new Map();

const provider = new Provider(issuer, {
  clients: config.clients,
  jwks: config.jwks,
  cookies: { keys: [randomBytes(32).toString("hex")] },
  findAccount: (_ctx, sub) => ({ accountId: sub, claims: () => ({ sub }) }),
  // By default it calls no private address, and here the registered endpoints are on loopback.
  fetch: (url, options) => {
    const isRegistered = config.clients.some(
      (client) => client.backchannel_client_notification_endpoint === String(url),
    );
    return fetch(url, isRegistered ? { ...options, dispatcher: undefined } : options);
  },
  features: {
    dPoP: { enabled: true, nonceSecret: randomBytes(32), requireNonce: () => true },
    resourceIndicators: {
      enabled: true,
      useGrantedResource: () => true,
      getResourceServerInfo: (_ctx, resource) => ({
        scope: resource === config.resource ? "orders:read refunds:execute" : "orders:read",
        accessTokenFormat: "jwt",
      }),
    },
    ciba: {
      enabled: true,
      deliveryModes: ["poll", "ping"],
      processLoginHint: (_ctx, hint) => hint,
      validateRequestContext() {},
      verifyUserCode() {},
      triggerAuthenticationDevice(_ctx, request) {
        pending.set(request.jti, request);
      },
    },
    richAuthorizationRequests: {
      enabled: true,
      types: { pg_deputy_approval: { validate() {} } },
      authorizationDetailsForAccessToken: (_ctx, _token, source) => source?.rar,
    },
  },
});

const ownKeys = createLocalJWKSet({
  keys: config.jwks.keys.map(({ kty, n, e, kid }) => ({ kty, n, e, kid })),
});

// RFC 8693, which oidc-provider leaves to its user.
async function exchange(ctx) {
  const { client, params } = ctx.oidc;
  const proof = await grants.validateDpop(provider, ctx);
  if (!proof) throw new errors.InvalidGrant("a DPoP proof is required");
  await grants.checkDpopReplay(provider, ctx, proof, client.clientId);

  const { payload: user } = await jwtVerify(params.subject_token, ownKeys, {
    issuer,
    typ: "at+jwt",
  }).catch((cause) => {
    throw new errors.InvalidGrant({ cause });
  });
  if (user.client_id !== client.clientId || (user.cnf && user.cnf.jkt !== proof.thumbprint)) {
    throw new errors.InvalidGrant("the subject token is another client's");
  }
  const granted = (user.scope ?? "").split(" ").filter((s) => STANDING_SCOPES.includes(s));
  if (!params.scope?.split(" ").every((scope) => granted.includes(scope))) {
    throw new errors.InvalidScope("an exchange only narrows", params.scope);
  }
  const [resourceServer] = await grants.resolveRequestedResources(provider, ctx);
  if (!resourceServer) throw new errors.InvalidTarget("resource is required");

  const token = new provider.AccessToken({ accountId: user.sub, client, scope: params.scope });
  token.resourceServer = resourceServer;
  token.setThumbprint("jkt", proof.thumbprint);
  ctx.body = {
    access_token: await token.save(),
    issued_token_type: ACCESS_TOKEN,
    token_type: token.tokenType,
    expires_in: token.expiration,
    scope: token.scope,
  };
}

provider.registerGrantType("urn:ietf:params:oauth:grant-type:token-exchange", exchange, [
  "subject_token",
  "subject_token_type",
  "requested_token_type",
  "resource",
  "scope",
]);

async function answer(request, isApproved) {
  if (!isApproved) return provider.backchannelResult(request, new errors.AccessDenied());
  const grant = new provider.Grant({ accountId: request.accountId, clientId: request.clientId });
  grant.addOIDCScope("openid");
  grant.addResourceScope(config.resource, request.params.scope);
  await grant.save();
  const details = request.params.authorization_details;
  return provider.backchannelResult(request, grant, { rar: details && JSON.parse(details) });
}

provider.use(async (ctx, next) => {
  if (ctx.path !== "/device") return next();
  const request = pending.get(ctx.query.auth_req_id);
  if (ctx.method !== "POST" || !request) return next();
  pending.delete(request.jti);
  await answer(request, ctx.query.action === "approve");
  ctx.body = request.params;
});

for (const event of ["server_error", "grant.error", "backchannel.error", "authorization.error"]) {
  provider.on(event, (_ctx, error) => console.error(event, error));
}

const tls = { cert: readFileSync(config.cert), key: readFileSync(config.key) };
createServer(tls, provider.callback()).listen(config.port, "127.0.0.1");
