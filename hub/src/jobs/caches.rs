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
        let reader = caller.clone();
        let nodes = self.fleet.apply(move |fleet, _| {
            let idle = || {
                fleet
                    .idle_warm_nodes(&id)
                    .into_iter()
                    .filter(|node| reader.sees_team(fleet.team_of_node(node)))
                    .collect()
            };
            fleet.warm_repositories().contains(&id).then(idle)
        });
        Ok(nodes.await?)
    }
}
