//! What all sessions share, and what outlives a reload.

use std::path::Path;
use std::sync::{Arc, Mutex};

use pg_deputy_support::lock;
use tokio_util::task::TaskTracker;

use crate::approval::{Ledger, Mailboxes};
use crate::issuer::Grants;
use crate::session::{FailedLogins, Quotas, Registry};
use crate::setup::Setup;

pub struct Proxy {
    setup: Mutex<Arc<Setup>>,
    pub clients: Registry,
    pub quotas: Quotas,
    pub failed_logins: FailedLogins,
    pub grants: Grants,
    pub approvals: Ledger,
    pub mailboxes: Mailboxes,
    /// What a drain waits for: connections, and webhooks on their way.
    pub tasks: TaskTracker,
}

impl Proxy {
    pub fn new(setup: Setup) -> Arc<Self> {
        let (clients, quotas, failed_logins, grants, approvals, mailboxes, tasks) =
            Default::default();
        let setup = Mutex::new(Arc::new(setup));
        Arc::new(Self {
            setup,
            clients,
            quotas,
            failed_logins,
            grants,
            approvals,
            mailboxes,
            tasks,
        })
    }

    pub fn setup(&self) -> Arc<Setup> {
        lock(&self.setup).clone()
    }

    /// A file that has an error changes nothing.
    pub fn reload(&self, path: &Path) -> Result<(), String> {
        let old = self.setup();
        let new = Arc::new(Setup::load(path, Some(&old))?);
        *lock(&self.setup) = new.clone();
        old.replace_with(&new);
        Ok(())
    }

    /// Drops what has timed out.
    pub fn sweep(&self) {
        self.grants.sweep();
        self.approvals.sweep();
        self.failed_logins.sweep();
    }
}
