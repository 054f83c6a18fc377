\set VERBOSITY terse
\set jwks `"$PYTHON" client.py jwks`

SELECT deputy.trust_issuer('http://idp.example', audience => 'shop-db');
SELECT deputy.trust_issuer('idp', audience => 'shop-db', jwks_url => 'keys.json');
SELECT deputy.trust_issuer('https://issuer.example', audience => ' ');
SELECT deputy.trust_issuer('https://issuer.example', 'shop-db', jwks => '[]');
SELECT deputy.trust_issuer('https://issuer.example', 'shop-db', jwks => '{"keys": [{"kty": "oct", "k": "AA"}]}');
SELECT deputy.trust_issuer('https://issuer.example', 'shop-db', jwks => :'jwks', jwks_url => 'https://issuer.example/keys');
SELECT deputy.distrust_issuer('https://issuer.example');

CREATE TABLE early (owner_sub text);
SELECT deputy.protect('early');

-- A trailing slash or newline makes no difference, and a second call replaces the first.
SELECT deputy.trust_issuer(E'https://issuer.example/\r\n', 'old', jwks => :'jwks');
SELECT deputy.trust_issuer('https://issuer.example', E'shop-db\n', jwks => :'jwks');
SELECT issuer, audience, kty, alg FROM deputy.issuers JOIN deputy.keys USING (issuer);

SELECT deputy.trust_issuer('second', 'shop-db', jwks => :'jwks');
SELECT deputy.protect('early');
SELECT deputy.protect('early', issuer => 'third');
SELECT deputy.distrust_issuer('second');
DROP TABLE early;

SELECT deputy.revoke();
SELECT deputy.revoke(subject => 'a', actor => 'b');
SELECT deputy.revoke(subject => 'a'), deputy.revoke(subject => 'a');
SELECT kind, value FROM deputy.revocations;
SELECT deputy.unrevoke(actor => 'a');
SELECT deputy.unrevoke(subject => 'a');
