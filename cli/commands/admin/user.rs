//! `muster user`

use crate::Context;
use crate::ui::output;
use anyhow::Result;
use muster_common::base::ids::Name;
use muster_common::base::wire;
use muster_proto::v1::{ListUsersRequest, RevokeUserRequest, User};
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
}

impl Command {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let mut access = context.hub().await?.access();
        if let Self::Revoke { name } = self {
            access.revoke_user(RevokeUserRequest { name: name.to_string() }).await?;
            return output::either(
                context.json,
                &json!({"name": name, "state": "revoked"}),
                &format!("revoked {name}"),
            );
        }
        let users = access.list_users(ListUsersRequest {}).await?.into_inner().users;
        let state = |user: &User| if user.revoked { "revoked" } else { "active" };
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
                ]
            };
            output::listing(
                "NAME ROLE STATE SINCE REPOSITORIES",
                users.iter().map(row).collect(),
                "nobody has logged in",
            )?;
        }
        Ok(0)
    }
}
