//! What the hub knows of a repository's caches. They are on the nodes, which only say that they have one.

use super::Jobs;
use crate::access::{Action, Actor};
use muster_common::Error;
use muster_common::base::ids::Name;

impl Jobs {
    /// `None` if no node has a cache of the repository, and otherwise those of them that are idle.
    pub(crate) async fn idle_nodes_with_cache(
        &self,
        caller: &Actor,
        repository: &str,
    ) -> Result<Option<Vec<Name>>, Error> {
        let id = self.repositories.repository_for(caller, Action::ReadRepository, repository).await?.id;
        let nodes = self.fleet.apply(move |fleet, _| {
            fleet.warm_repositories().contains(&id).then(|| fleet.idle_warm_nodes(&id))
        });
        Ok(nodes.await?)
    }
}
