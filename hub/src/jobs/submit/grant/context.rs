//! Gives a job's agents the instructions, skills and MCP servers that admins keep.

use super::Granting;
use muster_common::Error;
use muster_common::agent::context::{self, ContextItem};
use muster_common::base::ids::SecretName;
use muster_common::job::grant::GrantedSecret;
use muster_common::job::spec::JobSpec;
use muster_common::network::Selector;

impl Granting<'_> {
    /// A server that the job cannot have is left out, with a warning.
    pub(super) async fn add_context(&mut self, spec: &JobSpec) -> Result<(), Error> {
        for item in
            self.submitter.context.for_job(spec.source.as_ref().map(|source| &source.repository)).await?
        {
            match self.admit_server(&item, spec).await? {
                Ok(()) => self.grant.context.push(item),
                Err(why) => self
                    .grant
                    .warnings
                    .push(format!("warning: the MCP server {} is left out: {why}", item.name)),
            }
        }
        Ok(())
    }

    async fn admit_server(
        &mut self,
        item: &ContextItem,
        spec: &JobSpec,
    ) -> Result<Result<(), String>, Error> {
        let Some((url, secret)) = item.remote() else { return Ok(Ok(())) };
        let (rule, person) = (context::rule_for(url)?, &self.caller.name);
        if let Err(why) = self.policy.pick(&Selector::Rule(rule.clone()), true) {
            return Ok(Err(why));
        }
        let Some(name): Option<&SecretName> = secret else { return Ok(Ok(())) };
        if spec.strangers_commit.is_some() {
            return Ok(Err("a job on a stranger's commit gets no secret".to_owned()));
        }
        let Some(row) =
            self.find_secret(name, self.belonging.owns_repository && item.repository.is_some()).await?
        else {
            return Ok(Err(format!("there is no secret {name}")));
        };
        let users = self.submitter.secrets.users_for(&row, self.caller).await?;
        let is_for_servers = |granted: &GrantedSecret| {
            self.grant
                .context
                .iter()
                .any(|other| other.remote().is_some_and(|(_, key)| key == Some(&granted.name)))
        };
        if self.is_unconfined {
            return Ok(Err(format!("only a sandbox can bind {name} to its host")));
        } else if !users.contains(person) {
            return Ok(Err(format!("{person} may not use the secret {name}")));
        } else if !row.hosts.is_empty() && !row.hosts.iter().any(|host| host.reaches_all_of(&rule)) {
            return Ok(Err(format!("the secret {name} is not for {rule}")));
        } else if spec.env.contains_key(name.as_str())
            || (row.hosts.is_empty() && self.granted(name).is_some_and(|granted| !is_for_servers(granted)))
        {
            return Ok(Err(format!(
                "the job has {name} for another use, which binding it to {rule} would break"
            )));
        }
        self.needs.trust_only(users);
        match self.grant.secrets.iter_mut().find(|granted| granted.name == *name) {
            Some(granted) => granted.maker_hosts.extend(row.hosts.is_empty().then_some(rule)),
            None => self.grant.secrets.push(GrantedSecret {
                name: name.clone(),
                on_node: false,
                setup_only: false,
                agent_only: true,
                maker_hosts: vec![rule],
            }),
        }
        Ok(Ok(()))
    }
}
