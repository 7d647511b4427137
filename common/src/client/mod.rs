//! Connecting to a hub.

pub mod address_book;
pub mod connect;
pub(crate) mod https_proxy;
