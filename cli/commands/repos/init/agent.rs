//! Finds the agent for a first job, and asks for its key.

use crate::client::Client;
use crate::ui::{failure, output, terminal};
use crate::views::agents::{Readiness, survey};
use anyhow::Result;
use muster_common::base::ids::SecretName;
use muster_common::job::grant;
use muster_proto::v1::SetSecretRequest;

const SHORTEST_KEY: usize = 8;

/// Returns every agent, with the best choice first.
pub(super) async fn set_up(client: &Client, may_ask: bool) -> Result<Vec<Readiness>> {
    let agents = survey(client).await?;
    let installed: Vec<_> = agents.iter().filter(|agent| agent.is_installed()).collect();
    let names: Vec<_> = installed.iter().map(|agent| &agent.name).collect();
    output::say(&format!("agents that are installed: {}", output::list_or(&names, "none")));
    if !may_ask || installed.iter().any(|agent| agent.ready && !agent.only_unconfined) {
        return Ok(agents);
    }
    let mut asked = Vec::new();
    for agent in installed {
        let Some(name) = agent.key_to_store.as_ref().filter(|name| !asked.contains(name)) else { continue };
        asked.push(name);
        if ask_for_key(client, agent, &name.parse()?).await? {
            return survey(client).await;
        }
    }
    Ok(agents)
}

/// Returns whether one was stored.
async fn ask_for_key(client: &Client, agent: &Readiness, name: &SecretName) -> Result<bool> {
    output::say(&format!("{} needs a key. The hub keeps it, and jobs see only a placeholder", agent.name));
    if let Some(login) = &agent.subscription {
        output::say(&format!("for a subscription, skip this and run `muster secret set {login} --on-node`"));
    }
    let mut offered = std::env::var(name.as_str()).ok().filter(|value| !value.trim().is_empty());
    if offered.is_some() && !terminal::confirm(&format!("Store the {name} that this shell has?")).await? {
        offered = None;
    }
    loop {
        let typed = match offered.take() {
            Some(value) => value,
            None => terminal::ask_hidden(&format!("Paste {name}, or press Enter to skip:")).await?,
        };
        if typed.trim().is_empty() {
            return Ok(false);
        }
        match store(client, name, &typed).await {
            Ok(()) => {
                output::say(&format!("stored {name}"));
                return Ok(true);
            }
            Err(error) => output::say(&format!("it was not stored: {}", failure::describe(&error))),
        }
    }
}

async fn store(client: &Client, name: &SecretName, typed: &str) -> Result<()> {
    let value = grant::clean_value(name.as_str(), typed)?;
    grant::check_agent_key(name, &value)?;
    // A stray answer would be masked wherever it occurs in a log.
    muster_common::require!(value.len() >= SHORTEST_KEY, "it is too short to be a key");
    let request = SetSecretRequest { name: name.to_string(), value, hosts: None, users: None, team: None };
    Ok(client.policy().set_secret(request).await.map(drop)?)
}
