//! `muster policy`

use crate::Context;
use crate::client::words;
use crate::ui::output;
use anyhow::Result;
use muster_common::Error;
use muster_common::base::ids::Name;
use muster_common::base::wire::{self};
use muster_common::network::{Rule, Selector};
use muster_proto::v1::{EgressPolicy, GetPolicyRequest, SetCeilingRequest, SetGroupRequest};
use serde_json::json;
use std::collections::BTreeMap;

/// Set what jobs may ask to reach. A change holds for the jobs that are submitted after it
#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Show the ceiling and the host groups
    #[command(after_help = "Examples:
  muster policy show")]
    Show,
    /// Define a host group, which `@NAME` then stands for (admins only)
    #[command(after_help = "Examples:
  muster policy group packages packages.example.com 'GET,HEAD *.cdn.example.com'
  muster policy group packages --remove")]
    Group {
        #[arg(value_parser = group_name)]
        name: Name,
        /// As for `muster run --allow`. They replace the group's rules
        #[arg(value_name = "RULE", required_unless_present = "remove")]
        rules: Vec<Rule>,
        /// Remove the group
        #[arg(long, conflicts_with = "rules")]
        remove: bool,
    },
    /// Set the most that any job may be allowed (admins only)
    #[command(after_help = "Examples:
  muster policy ceiling @packages '*.example.com'
  muster policy ceiling --nothing
  muster policy ceiling --remove")]
    Ceiling {
        /// They replace the ceiling
        #[arg(value_name = "RULE|@GROUP", required_unless_present_any = ["nothing", "remove"])]
        rules: Vec<Selector>,
        /// Let no confined job reach anything
        #[arg(long, conflicts_with_all = ["rules", "remove"])]
        nothing: bool,
        /// Have no ceiling: a job may ask for any public host
        #[arg(long, conflicts_with = "rules")]
        remove: bool,
    },
}

fn group_name(text: &str) -> Result<Name, Error> {
    text.strip_prefix('@').unwrap_or(text).parse()
}

impl Command {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let mut hub = context.hub().await?.policy();
        let policy = match self {
            Self::Show => hub.get_policy(GetPolicyRequest {}).await,
            Self::Group { name, rules, .. } => {
                hub.set_group(SetGroupRequest { name: name.into(), rules: wire::strings(rules) }).await
            }
            Self::Ceiling { rules, remove, .. } => {
                hub.set_ceiling(SetCeilingRequest { ceiling: (!remove).then(|| words(&rules)) }).await
            }
        };
        let EgressPolicy { groups, ceiling } = policy?.into_inner();
        let groups: BTreeMap<_, _> = groups.into_iter().map(|(name, rules)| (name, rules.words)).collect();
        let ceiling = ceiling.map(|ceiling| ceiling.words);
        if context.json {
            return output::json(&json!({"ceiling": ceiling, "groups": groups})).map(|()| 0);
        }
        let ceiling = match ceiling {
            Some(rules) => output::list_or(&rules, "nothing: no confined job may reach any host"),
            None => "not set: a job may ask for any public host".to_owned(),
        };
        let groups = groups.iter().map(|(name, rules)| vec![format!("@{name}"), output::list_or(rules, "")]);
        output::table([vec!["ceiling".to_owned(), ceiling]].into_iter().chain(groups)).map(|()| 0)
    }
}
