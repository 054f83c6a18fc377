-- Added to the shop: indirect ways to a refund, and other things that need approval.

CREATE TABLE notes (
    id        bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    owner_sub text NOT NULL,
    body      text NOT NULL
);
SELECT deputy.protect('notes', read => 'notes', insert => 'notes');

CREATE FUNCTION pay_back(order_id bigint) RETURNS text LANGUAGE sql
    AS $$ INSERT INTO refunds (order_id, amount) VALUES (order_id, 1) RETURNING 'paid back' $$;
SELECT deputy.allow_function('pay_back(bigint)', scope => 'notes');

CREATE FUNCTION pay_back_quietly(order_id bigint) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO refunds (order_id, amount) VALUES (order_id, 1);
    RETURN 'paid back';
EXCEPTION WHEN OTHERS THEN
    RETURN 'swallowed';
END $$;
SELECT deputy.allow_function('pay_back_quietly(bigint)', scope => 'notes');

-- A complaint is refunded at commit.
CREATE TABLE complaints (owner_sub text NOT NULL, order_id bigint PRIMARY KEY);
SELECT deputy.protect('complaints', read => 'notes', insert => 'notes');
CREATE FUNCTION settle() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pay_back_quietly(NEW.order_id);
    RETURN NULL;
END $$;
CREATE CONSTRAINT TRIGGER settle AFTER INSERT ON complaints INITIALLY DEFERRED
    FOR EACH ROW EXECUTE FUNCTION settle();

-- No rollback undoes a sequence, so it counts calls as the world outside would.
CREATE SEQUENCE payouts MINVALUE 0 START 0;
SELECT nextval('payouts');
CREATE FUNCTION pay_out(order_id bigint, amount numeric) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = public, pg_temp AS $$
BEGIN
    PERFORM nextval('payouts');
    INSERT INTO refunds (owner_sub, order_id, amount) VALUES (deputy.owner_sub(), order_id, amount);
    RETURN 'paid out';
END $$;
SELECT deputy.allow_function('pay_out(bigint, numeric)', scope => 'refunds:execute');

CREATE TABLE cards (owner_sub text PRIMARY KEY, number text NOT NULL);
SELECT deputy.protect('cards', read => 'cards:read');
SELECT deputy.require_approval('cards:read');

CREATE TABLE vouchers (id serial PRIMARY KEY, owner_sub text NOT NULL, code text NOT NULL);
SELECT deputy.protect('vouchers', read => 'orders:read', delete => 'refunds:execute',
    read_columns => '{id, owner_sub}');

CREATE TABLE addresses (owner_sub text PRIMARY KEY, city text NOT NULL, updated_at timestamptz);
SELECT deputy.protect('addresses', read => 'orders:read', update => 'refunds:execute');
CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    NEW.updated_at = clock_timestamp();
    RETURN NEW;
END $$;
CREATE TRIGGER stamp BEFORE UPDATE ON addresses FOR EACH ROW EXECUTE FUNCTION stamp();
