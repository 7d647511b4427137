//! `muster doctor`

use crate::Context;
use crate::client::Client;
use crate::ui::output;
use anyhow::{Context as _, Result, bail};
use muster_common::base::files::StateFile;
use muster_common::base::home::{Daemon, Home};
use muster_common::base::ids::Name;
use muster_common::base::text::shorten;
use muster_common::client::credentials::Credentials;
use muster_common::fleet::doctor::{Diagnosis, Row};
use muster_common::fleet::posture::Posture;
use muster_common::fleet::role::Role;
use muster_node::Identity;
use muster_proto::v1::NodeRequest;

const EXIT_HAS_PROBLEMS: u8 = 1;
const WIDEST_CELL: usize = 48;

/// Show what a node has unconfined and in its sandbox, with a next step for each difference
///
/// The node's daemon looks, so this is what jobs get, whatever your own shell has. It shows the names of credentials
/// and never their values. Exits with 1 if the node has a problem; a difference alone is none.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster doctor
  muster doctor --node build-1
  muster doctor --json | jq '.rows[] | select(.next_step)'")]
pub(crate) struct Args {
    /// [default: this machine's]
    #[arg(long, value_name = "NAME")]
    node: Option<Name>,
}

impl Args {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        context.resume().await?;
        let (client, name) = match self.node {
            Some(name) => (context.hub().await?, name),
            None => own_node(&context.home).await?,
        };
        let spinner = output::Spinner::new(&format!("{name} is looking at its host and its sandbox"));
        let answer = client.fleet().diagnose(NodeRequest { name: name.to_string() }).await?.into_inner();
        drop(spinner);
        let diagnosis: Diagnosis = serde_json::from_str(&answer.json)
            .context("the node's answer cannot be read; upgrade this `muster`")?;
        if context.json {
            let mut json = serde_json::to_value(&diagnosis)?;
            json["node"] = name.as_str().into();
            output::json(&json)?;
        } else {
            show(&name, &diagnosis)?;
        }
        Ok(if diagnosis.problems.is_empty() { 0 } else { EXIT_HAS_PROBLEMS })
    }
}

/// This home's node, and a client that may ask about it.
async fn own_node(home: &Home) -> Result<(Client, Name)> {
    let Some(Identity { credentials, .. }) = Identity::load(home)? else {
        bail!(
            "{} holds no node; `muster up` or `muster node join TOKEN` makes one, and --node NAME looks at another",
            home.path().display()
        );
    };
    let name = credentials.name.clone();
    if home.running(Daemon::Node).is_none() {
        let log = home.log_file(Daemon::Node);
        let why =
            if log.exists() { format!(". {} may say why it stopped", log.display()) } else { String::new() };
        bail!(
            "the daemon of node {name} is not running; start it with `muster up` or `muster node serve`{why}"
        );
    }
    let may_ask = |login: &Credentials| {
        login.hub.authority_sha256 == credentials.hub.authority_sha256 && login.role != Role::Viewer
    };
    if let Some(login) = Credentials::load(&home.login_file())?.filter(may_ask) {
        return Ok((Client::with(login)?, name));
    }
    Ok((crate::client::connect_as(&credentials).await?, name))
}

fn show(name: &Name, diagnosis: &Diagnosis) -> Result<()> {
    let Diagnosis { sandbox, rows, problems } = diagnosis;
    let posture = sandbox.as_ref().and_then(|text| text.split(',').next()?.parse::<Posture>().ok());
    let kind = match (sandbox, posture) {
        (Some(text), Some(posture)) => text.replacen(&posture.to_string(), &posture.explained(), 1),
        (text, _) => text.clone().unwrap_or_else(|| "none to show".to_owned()),
    };
    output::fields([("node", Some(name.to_string())), ("sandbox", Some(kind))])?;
    output::line("")?;
    let confined = match posture {
        Some(Posture::LinuxLandlock) => "HOST SANDBOX",
        _ if sandbox.is_some() => "SANDBOX",
        _ => "",
    };
    let heading = ["TOPIC", "NAME", "HOST (UNCONFINED)", confined].map(str::to_owned);
    let lines = rows.iter().flat_map(|row| lines(row, sandbox.is_some()));
    output::table([heading.to_vec()].into_iter().chain(lines))?;

    let differences = diagnosis.differences();
    let steps: Vec<_> =
        differences.iter().map(|(step, names)| format!("{}: {step}", names.join(", "))).collect();
    for (title, items) in [("Differences", &steps), ("Problems", problems)] {
        if !items.is_empty() {
            output::line("")?;
            output::line(&format!("{title}:"))?;
            items.iter().try_for_each(|item| output::line(&format!("- {item}")))?;
        }
    }
    Ok(())
}

/// A value of several lines, as `PATH` is, takes as many in the table.
fn lines(row: &Row, has_sandbox: bool) -> Vec<Vec<String>> {
    let cells = |value: &Option<String>| -> Vec<_> {
        value.as_deref().unwrap_or("-").lines().map(|line| shorten(line, WIDEST_CELL)).collect()
    };
    let sandbox = if has_sandbox { cells(&row.sandbox) } else { Vec::new() };
    let columns = [vec![row.topic.to_string()], vec![row.name.clone()], cells(&row.host), sandbox];
    let height = columns.iter().map(Vec::len).max().unwrap_or_default();
    let cell = |column: &Vec<String>, index| column.get(index).cloned().unwrap_or_default();
    (0..height).map(|index| columns.iter().map(|column| cell(column, index)).collect()).collect()
}
