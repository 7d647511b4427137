//! Moving commits between machines.
//!
//! The `git` program works on people's checkouts and on remotes, where their configuration must apply.
//! libgit2 works on everything that Muster stores, because it runs no hook and no filter.

pub mod changes;
pub mod compact;
pub mod contents;
pub mod export;
pub mod gitmodules;
pub mod large;
pub mod lfs;
pub mod objects;
pub mod pack_file;
pub mod program;
pub mod refs;
pub mod transfer;
pub mod url;
