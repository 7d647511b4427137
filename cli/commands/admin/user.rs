//! `muster user`

use crate::Context;
use crate::ui::output;
use anyhow::Result;
use muster_common::base::ids::Name;
use muster_common::base::wire;
use muster_proto::v1::{AllowUserRequest, ListUsersRequest, RevokeUserRequest, User};
use serde_json::json;

/// Manage people (admins only)
#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// List the people who have logged in
    #[command(after_help = "Examples:
  muster user list")]
    List,
    /// End all of a person's logins, tokens and grants, and cancel their jobs
    #[command(after_help = "Examples:
  muster user revoke ci")]
    Revoke { name: Name },
    /// Let the provider's account of that name sign in as somebody who has a token's login, or was revoked
    #[command(after_help = "Examples:
  muster user allow ops")]
    Allow { name: Name },
}

impl Command {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let mut access = context.hub().await?.access();
        if let Self::Allow { name } = &self {
            access.allow_user(AllowUserRequest { name: name.to_string() }).await?;
            let line = format!("the provider's account {name} can now sign in as {name}");
            return output::either(context.json, &json!({"name": name, "allowed": true}), &line);
        }
        if let Self::Revoke { name } = self {
            access.revoke_user(RevokeUserRequest { name: name.to_string() }).await?;
            return output::either(
                context.json,
                &json!({"name": name, "state": "revoked"}),
                &format!("revoked {name}"),
            );
        }
        let users = access.list_users(ListUsersRequest {}).await?.into_inner().users;
        let state = |user: &User| muster_common::json::User::of(user).state;
        let has_teams = users.iter().any(|user| !user.teams.is_empty());
        let since = |user: &User| wire::timestamp(user.created_at).ok();
        if context.json {
            output::json(&users.iter().map(muster_common::json::User::value).collect())?;
        } else {
            let row = |user: &User| {
                vec![
                    user.name.clone(),
                    user.role.clone(),
                    state(user).to_owned(),
                    output::or_dash(since(user).map(output::moment)),
                    if user.all_repositories || user.role == "admin" { "all" } else { "theirs" }.to_owned(),
                    if has_teams { output::list_or(&user.teams, "-") } else { String::new() },
                ]
            };
            output::listing(
                &format!("NAME ROLE STATE SINCE REPOSITORIES {}", if has_teams { "TEAMS" } else { "" }),
                users.iter().map(row).collect(),
                "nobody has logged in",
            )?;
        }
        Ok(0)
    }
}
