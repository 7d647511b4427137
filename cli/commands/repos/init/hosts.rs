//! What becomes of the hosts that the trial wanted: the repository's defaults, or a command for an admin.

use super::trial::Decision;
use crate::client::{Client, words};
use crate::ui::output;
use anyhow::Result;
use muster_common::base::wire;
use muster_common::job::Job;
use muster_common::network::{Contact, Destination, Host, LEADS_TO, NO_RULE, Rule, Selector, Verdict};
use muster_proto::v1::{JobRequest, Repository, SetRepositoryRequest};

/// A host that setup alone wanted is for setup alone.
fn add(repository: &mut Repository, rule: String, is_setup_only: bool) {
    if !is_setup_only {
        repository.setup_allow.retain(|listed| *listed != rule);
    }
    let is_listed = repository.allow.contains(&rule) || repository.setup_allow.contains(&rule);
    let list = if is_setup_only { &mut repository.setup_allow } else { &mut repository.allow };
    list.extend((!is_listed).then_some(rule));
}

/// Returns the repository as it is now.
pub(super) async fn save(client: &Client, id: &str, decisions: &[Decision]) -> Result<Repository> {
    // Read afresh, since the job may have taken long.
    let before = super::repository(client, id).await?;
    let mut after = before.clone();
    for Decision { question, allowed } in decisions {
        allowed.iter().for_each(|selector| add(&mut after, selector.to_string(), question.is_setup_only));
    }
    let changed = |old: &Vec<String>, new: &Vec<String>| (old != new).then(|| words(new));
    let request = SetRepositoryRequest {
        id: id.to_owned(),
        allow: changed(&before.allow, &after.allow),
        setup_allow: changed(&before.setup_allow, &after.setup_allow),
        ..Default::default()
    };
    Ok(client.policy().set_repository(request).await?.into_inner())
}

/// The command that would allow what the job was denied, and what it was given. `None` if that is nothing.
pub(super) async fn for_an_admin(
    client: &Client,
    before: &Repository,
    job: &Job,
    given: &[Selector],
) -> Result<Option<String>> {
    let egress = client.jobs().get_egress(JobRequest { id: job.id.to_string() }).await?.into_inner();
    let (contacts, mut after): (Vec<Contact>, _) = (wire::convert_all(egress.contacts)?, before.clone());
    // No contact says which step made it, so checks get a host only if one of them failed.
    let is_setup_only = job.checks().all(|check| check.passed() != Some(false));
    let denied = contacts.iter().filter(|contact| contact.verdict == Verdict::Denied).filter_map(mend);
    wire::strings(given).into_iter().chain(denied).for_each(|rule| add(&mut after, rule, is_setup_only));
    if after == *before {
        return Ok(None);
    }
    let mut command = ["muster", "repo", "set", &before.id].map(str::to_owned).to_vec();
    // Each list that is given replaces the old one.
    for (flag, list) in [("--allow", after.allow), ("--setup-allow", after.setup_allow)] {
        command.extend(list.into_iter().flat_map(|rule| [flag.to_owned(), rule]));
    }
    Ok(Some(output::command_line(&command)))
}

/// The rule whose lack was the reason for a denial.
fn mend(contact: &Contact) -> Option<String> {
    let host = match contact.reason.as_deref()? {
        NO_RULE => Host::parse(&contact.host)?,
        reason => Host::Address(reason.strip_prefix(LEADS_TO)?.split(',').next()?.parse().ok()?),
    };
    Some(Rule::only(&Destination { host, port: contact.port }).to_string())
}
