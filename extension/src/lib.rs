//! pg_deputy: Postgres verifies an agent's token, confines its session, and holds sensitive
//! changes for the user's approval. `docs/architecture.md` follows a transaction through it.

mod api;
mod approvals;
mod attach;
mod audit;
mod changes;
mod config;
mod confine;
mod frames;
mod handover;
mod identity;
mod keys;
mod limits;
mod owner;
mod pg;
mod rows;
mod scopes;
mod scrub;
mod session;
mod statement;
mod table;
#[cfg(any(test, feature = "pg_test"))]
mod tests;
mod tokens;

#[cfg(test)]
use tests::pg_test;

pgrx::pg_module_magic!();

#[pgrx::pg_guard]
extern "C-unwind" fn _PG_init() {
    // Loaded any other way, no session is confined: nobody can attach, and policies give no rows.
    if pg::server::is_preloading() {
        limits::define_settings();
        keys::define_settings();
        audit::define_settings();
        pg::guc::reserve_prefix("deputy");
        pg::hooks::install();
        keys::worker::register();
    }
}
