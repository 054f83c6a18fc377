-- Everything is for superusers, but for what agents, policies and defaults call.

REVOKE ALL ON ALL TABLES IN SCHEMA deputy FROM PUBLIC, deputy_agent;
REVOKE ALL ON ALL ROUTINES IN SCHEMA deputy FROM PUBLIC, deputy_agent;
GRANT EXECUTE ON ROUTINE
    deputy.nonce, deputy.attach, deputy.approve, deputy.open_channel,
    deputy.owner_sub, deputy.has_scope, deputy.may_request, deputy.claims, deputy.actors,
    deputy.owner_text, deputy.owner_uuid, deputy.owner_bigint, deputy.refuse_row,
    deputy.is_confined, deputy.is_agent, deputy.count_row, deputy.row_changed, deputy.permissions
TO PUBLIC;
GRANT EXECUTE ON FUNCTION deputy.describe TO deputy_agent;
