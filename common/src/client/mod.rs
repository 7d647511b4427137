//! Connecting to a hub.

pub mod address_book;
pub mod connect;
pub mod credentials;
pub(crate) mod https_proxy;
pub mod status;
