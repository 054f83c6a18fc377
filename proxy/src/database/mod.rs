//! Connections to Postgres, and the pool of those that have an open channel.

mod backend;
mod connection;
mod connector;
mod pool;
mod queue;
mod scram;

pub use backend::Backend;
pub use connection::Connection;
pub use connector::Connector;
pub use pool::{Lease, Pool, PoolSettings};
pub use queue::UserId;
