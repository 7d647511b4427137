//! `muster node`

mod check;
mod leave;

use crate::Context;
use crate::local::daemons;
use crate::local::node_flags::NodeFlags;
use crate::ui::output;
use crate::ui::token::TokenArgs;
use anyhow::{Result, ensure};
use muster_common::base::home::Daemon;
use muster_common::base::ids::Name;
use muster_node::Identity;
use muster_proto::v1::{MoveJobsResponse, NodeRequest};
use serde_json::json;

/// Make this machine a node, or manage one
#[derive(clap::Subcommand)]
pub(crate) enum Command {
    Join(Join),
    Serve(Serve),
    Check(check::Args),
    Leave(leave::Args),
    /// Show a node, and what its canary proved
    #[command(after_help = "Examples:
  muster node show build-1")]
    Show {
        name: Name,
    },
    /// Give a node no new jobs. Those that it has run to their end (admins only)
    #[command(after_help = "Examples:
  muster node drain build-1
  muster node drain build-1 --move")]
    Drain {
        name: Name,
        /// Have its agent jobs, and its jobs with --retries, go on from where they are on other nodes
        #[arg(long = "move")]
        move_jobs: bool,
    },
    /// Give a drained node jobs again (admins only)
    #[command(after_help = "Examples:
  muster node resume build-1")]
    Resume {
        name: Name,
    },
    /// Cut a node off for good. Its running jobs are lost (admins only)
    #[command(after_help = "Examples:
  muster node revoke build-1")]
    Revoke {
        name: Name,
    },
}

/// Enrol this machine with a hub. The node's key is made here, and stays here
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster node join TOKEN
  muster node join TOKEN --name build-1 --hub hub.example.com:7411")]
pub(crate) struct Join {
    #[command(flatten)]
    token: TokenArgs,
    /// [default: the host name]
    #[arg(long)]
    name: Option<Name>,
    /// Who may run jobs here, unconfined, if this machine has no sandbox [default: the admins]
    #[arg(long, value_name = "PERSON")]
    owner: Option<Name>,
    /// Succeed, and leave the token unspent, if this machine is a node of that hub already
    #[arg(long)]
    if_needed: bool,
}

/// Run the node in the foreground. Running jobs outlive it, and the next start picks them up
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster node serve
  muster node serve --executor docker --image debian:12 --slots 8 --label gpu=yes")]
pub(crate) struct Serve {
    #[command(flatten)]
    flags: NodeFlags,
    /// Let this person, or @admins, run jobs unconfined. That gives them this user's files and logins
    #[arg(long, value_name = "PERSON")]
    allow_host: Vec<String>,
    #[command(flatten)]
    starter: daemons::Starter,
}

impl Command {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let fleet = async || context.hub().await.map(|client| client.fleet());
        let request = |name: Name| NodeRequest { name: name.into() };
        let in_full = matches!(self, Self::Show { .. });
        let node = match self {
            Self::Join(join) => return join.run(context).await,
            Self::Serve(serve) => return serve.run(context).await,
            Self::Check(check) => return check.run(context).await,
            Self::Leave(leave) => return leave.run(context).await,
            Self::Show { name } => fleet().await?.get_node(request(name)).await,
            Self::Drain { name, move_jobs: true } => {
                return report_moves(&context, fleet().await?.move_jobs(request(name)).await?.into_inner());
            }
            Self::Drain { name, .. } => fleet().await?.drain_node(request(name)).await,
            Self::Resume { name } => fleet().await?.resume_node(request(name)).await,
            Self::Revoke { name } => fleet().await?.revoke_node(request(name)).await,
        };
        let node = node?.into_inner();
        if in_full {
            let request = muster_proto::v1::ListContainersRequest { node: Some(node.name.clone()) };
            let containers = context.hub().await?.events().list_containers(request).await?;
            return crate::views::node::show(&context, &node, &containers.get_ref().containers).map(|()| 0);
        }
        output::either(
            context.json,
            &muster_common::json::Node::value(&node),
            &format!("{} is {}", node.name, node.state),
        )
    }
}

fn report_moves(context: &Context, answer: MoveJobsResponse) -> Result<u8> {
    let json = muster_common::json::DrainedNode::value(&answer);
    let MoveJobsResponse { node, moving, staying } = answer;
    let node = muster_common::base::wire::required(node, "node")?;
    let mut lines = vec![format!("{} is {}", node.name, node.state)];
    lines.extend(moving.iter().map(|job| format!("job {job} moves")));
    lines.extend(staying.iter().map(|(job, why)| format!("job {job} stays: {why}")));
    if context.json { output::json(&json) } else { lines.iter().try_for_each(|line| output::line(line)) }
        .map(|()| 0)
}

impl Join {
    async fn run(self, context: Context) -> Result<u8> {
        let (home, addresses) = (&context.home, self.token.hub.clone());
        let token = self.token.read()?;
        if let Some(Identity { mut credentials, owner }) = Identity::load(home)? {
            let name = credentials.name.clone();
            // Even if it is revoked there: it still has that fleet's secrets, under names that this one may give to others.
            ensure!(
                credentials.hub.authority_sha256 == token.authority_sha256(),
                "this machine is node {name} of another hub; `muster node leave` takes it out of that fleet"
            );
            // Only a revoked key is refused a fresh certificate, whereas any call fails with an expired one.
            let answer = credentials.renew().await;
            if !answer.as_ref().is_err_and(crate::client::is_revoked) {
                ensure!(
                    self.if_needed,
                    "this machine is node {name} already; start it with `muster node serve`, or run `muster node leave` to enrol afresh"
                );
                ensure!(
                    self.name.is_none_or(|wanted| wanted == name)
                        && (self.owner.is_none() || self.owner == owner)
                        && (addresses.is_empty() || addresses == credentials.hub.addresses),
                    "this machine is node {name} already, with another name, owner or address of the hub; leave those out, or run `muster node leave` to enrol afresh"
                );
                answer?;
                return output::either(
                    context.json,
                    &json!({"name": name}),
                    &format!("joined as {name} already"),
                );
            }
        }
        let name = Identity::join(home, &token, self.name, self.owner).await?.credentials.name;
        output::either(
            context.json,
            &json!({"name": name}),
            &format!("joined as {name}; start it with `muster node serve`"),
        )
    }
}

impl Serve {
    async fn run(self, context: Context) -> Result<u8> {
        let mut settings = self.flags.over(&context.settings)?;
        if !self.allow_host.is_empty() {
            settings.allow_host = Some(self.allow_host.try_into()?);
        }
        muster_node::serve(
            &context.home,
            settings,
            daemons::enter_foreground(&context, Daemon::Node, self.starter)?,
        )
        .await
        .map(|()| 0)
    }
}
