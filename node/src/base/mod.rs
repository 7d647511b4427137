//! What every part of the node uses: its folders, its identity, and confining a process.

pub(crate) mod clock;
pub(crate) mod confine;
pub(crate) mod disk;
pub(crate) mod file_worker;
pub(crate) mod folders;
pub(crate) mod helper;
pub(crate) mod hub_client;
pub(crate) mod identity;
pub(crate) mod ipc;
pub(crate) mod mask;
pub(crate) mod overlay;
pub(crate) mod parallel;
pub(crate) mod remove;
pub(crate) mod resources;
pub(crate) mod sandbox_dir;
pub(crate) mod secrets;

/// Runs file work that may take long off the runtime's threads.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<T> {
    let span = tracing::Span::current();
    muster_common::base::blocking::run(move || span.in_scope(work)).await?
}
