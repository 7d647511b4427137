//! Ends attempts for which no daemon will come back.

use super::record::Record;
use super::{secrets, set_aside};
use crate::base::folders::{self, Folders};
use crate::base::sandbox_dir::SandboxDir;
use crate::supervisor::{Running, Spool, Stop};
use anyhow::Result;
use muster_common::base::files::StateFile;
use tokio::task::JoinSet;

/// Stops their jobs, and moves their logs and trees to `kept`. No daemon may be running.
pub(crate) async fn abandon_all(folders: &Folders) -> Result<()> {
    let (attempts, mut stopping) = (folders::entries(&folders.attempts)?, JoinSet::new());
    for folder in &attempts {
        for spool in super::services::spools_in(folder).into_iter().chain([Spool::in_folder(folder)]) {
            if let Some(running) = Running::reattach(&spool)? {
                stopping.spawn(running.wait(async { Stop::Cancelled }, || ()));
            }
        }
    }
    stopping.join_all().await;
    folders::entries(&folders.sandboxes)?.iter().for_each(|sandbox| crate::base::overlay::unmount(sandbox));
    for folder in &attempts {
        let _ = std::fs::remove_file(folder.join(secrets::FILE));
        if let Ok(Some(Record { sandbox, posture, user, .. })) =
            Record::load(&folder.join(crate::base::folders::RECORD))
        {
            let tree = SandboxDir::at(folders, sandbox, posture, user).tree();
            if tree.exists() {
                std::fs::rename(tree, folder.join("tree"))?;
            }
        }
        set_aside(&folders.kept, folder, "the node has left its fleet with this job undelivered");
    }
    Ok(())
}
