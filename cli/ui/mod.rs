//! Reading from and writing to a terminal.

pub(crate) mod browser;
pub(crate) mod failure;
pub(crate) mod output;
pub(crate) mod terminal;
pub(crate) mod token;
