//! `muster verify`

use crate::Context;
use crate::checkout::Checkout;
use crate::ui::output;
use anyhow::{Context as _, Result};
use muster_common::Error;
use muster_common::base::files::StateFile;
use muster_common::base::ids::CommitId;
use muster_common::base::text::quoted;
use muster_common::base::wire::{self};
use muster_common::client::credentials::Credentials;
use muster_common::fleet::posture::Isolation;
use muster_common::job::checkpoint::EarlierAttempt;
use muster_common::job::receipt::{Authority, Gate, ImageBuild, Receipt};
use muster_common::job::report::Ending;
use muster_common::network::Contact;
use serde_json::json;
use std::collections::BTreeSet;
use std::io::Read;
use std::path::{Path, PathBuf};

const EXIT_REJECTED: u8 = 1;
/// Far more than a hub countersigns. What is cut short here is rejected as damaged.
const MAX_FILE: u64 = 64 * 1024 * 1024;

/// Check a receipt, with no hub
///
/// Both its node and the hub must have signed it. Exits with 0 if it is good, and with 1 if it is rejected.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster verify receipt.json
  muster verify receipt.json --ca hub.pem --require-isolation container --require-success --commit HEAD")]
pub(crate) struct Args {
    /// From `muster receipt`, or - to read it from standard input
    file: PathBuf,
    /// The hub's certificate, from `muster hub ca` [default: that of the hub you are logged in to]
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// Reject it unless every step that ran was at least this isolated, and nobody had a shell in its tree
    #[arg(long, value_name = "sandbox|container", value_parser = confined)]
    require_isolation: Option<Isolation>,
    /// Reject it unless the job ended at this commit, and that is not held back. A full id, or in a checkout any revision
    #[arg(long, value_name = "COMMIT")]
    commit: Option<String>,
    /// Reject it unless the job exited with 0
    #[arg(long)]
    require_success: bool,
}

fn confined(text: &str) -> Result<Isolation, Error> {
    let isolation =
        text.parse().ok().filter(|asked| matches!(asked, Isolation::Sandbox | Isolation::Container));
    isolation.ok_or_else(|| Error::invalid("use sandbox or container"))
}

impl Args {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let authority = Authority::from_pem(&match &self.ca {
            Some(path) => read(path)?,
            None => Credentials::load(&context.home.login_file())?
                .context(
                    "nobody is logged in here; give the hub's certificate with --ca, from `muster hub ca`",
                )?
                .authority_pem
                .into_bytes(),
        })?;
        let commit = match &self.commit {
            Some(revision) => Some(resolve(revision).await?),
            None => None,
        };
        let gate = Gate { isolation: self.require_isolation, commit, success: self.require_success };
        let (receipt, reasons) = match authority.verify(&read(&self.file)?) {
            Ok(receipt) => {
                let objections = gate.objections(&receipt);
                (Some(receipt), objections)
            }
            Err(error) => (None, vec![format!("{error:#}")]),
        };
        if context.json {
            output::json(&json!({"verified": reasons.is_empty(), "reasons": reasons, "receipt": receipt}))?;
        } else if let Some(receipt) = &receipt {
            summarise(receipt, if reasons.is_empty() { "verified" } else { "rejected" })?;
        }
        for reason in &reasons {
            output::say(&format!("the receipt is rejected: {}", muster_common::base::text::one_line(reason)));
        }
        Ok(if reasons.is_empty() { 0 } else { EXIT_REJECTED })
    }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = match path == Path::new("-") {
        true => std::io::stdin().take(MAX_FILE).read_to_end(&mut bytes),
        false => std::fs::File::open(path).and_then(|file| file.take(MAX_FILE).read_to_end(&mut bytes)),
    };
    read.with_context(|| format!("cannot read {}", path.display()))?;
    Ok(muster_common::base::user_text::decode(&path.display().to_string(), &bytes)?.into_bytes())
}

/// A short id is never compared as a prefix: a commit that starts alike is cheap to make.
async fn resolve(revision: &str) -> Result<CommitId> {
    if let Ok(commit) = revision.to_ascii_lowercase().parse() {
        return Ok(commit);
    }
    let next_step =
        format!("{} is not a full commit id, so it must be looked up in a checkout", quoted(revision));
    Checkout::open(Path::new("."), &next_step).await?.resolve(Some(revision)).await
}

fn summarise(receipt: &Receipt, verdict: &str) -> Result<()> {
    let hosts = |contacts: &[Contact]| {
        let hosts: BTreeSet<_> = contacts.iter().map(|to| format!("{}:{}", to.host, to.port)).collect();
        output::list_or(&wire::strings(hosts), "nothing")
    };
    let ending = match (receipt.ending, receipt.exit_code) {
        (Ending::Exited, Some(code)) => format!("exited with {code}"),
        (ending, _) => ending.to_string(),
    };
    let built = |build: &ImageBuild| {
        format!("from ./{} at {}, {}", build.dockerfile, build.commit.short(), ImageBuild::CAVEAT)
    };
    let egress = receipt.egress.as_ref();
    let head = [
        ("receipt", Some(format!("{verdict}; signed by node {} and the hub", receipt.node))),
        ("job", Some(format!("{}, attempt {}, by {}", receipt.job, receipt.attempt, receipt.submitter))),
        ("ending", Some(format!("{ending}, at {:.0}", receipt.finished_at))),
        ("posture", Some(receipt.posture.explained())),
        ("image", receipt.image_digest.clone()),
        ("built", receipt.image_build.as_ref().map(built)),
    ];
    let steps = receipt.steps.iter().map(|step| {
        ("step", Some(format!("{} ({}): {}", step.kind, step.ran_in, output::command_line(&step.command))))
    });
    let shells = (receipt.shells.iter()).map(|shell| {
        (
            "shell",
            Some(format!(
                "{}{}confined, by {} at {:.0}",
                shell.port.map(|port| format!("to port {port}, ")).unwrap_or_default(),
                if shell.confined { "" } else { "un" },
                shell.by,
                shell.opened_at
            )),
        )
    });
    let earlier = receipt.earlier_attempts.iter().map(|earlier| {
        let EarlierAttempt { job, attempt, node, posture, .. } = earlier;
        ("goes on from", Some(format!("job {job}, attempt {attempt}, on {node}, {}", posture.explained())))
    });
    let tail = [
        ("base", receipt.base_commit.as_ref().map(ToString::to_string)),
        ("result", receipt.result_commit.as_ref().map(ToString::to_string)),
        ("held", receipt.secret_found.clone()),
        ("secrets", Some(output::list_or(&receipt.secrets, ""))),
        (
            "services",
            Some(output::list_or(&Vec::from_iter(receipt.services.iter().map(|service| &service.name)), "")),
        ),
        (
            "with",
            Some(output::list_or(
                &Vec::from_iter(
                    receipt.companions.iter().map(|other| format!("{} at {}", other.name, other.commit)),
                ),
                "",
            )),
        ),
        (
            "reached",
            Some(egress.map_or("not seen: the job was unconfined".to_owned(), |seen| hosts(&seen.reached))),
        ),
        ("denied", egress.map(|seen| hosts(&seen.denied))),
    ];
    output::fields(head.into_iter().chain(earlier).chain(steps).chain(shells).chain(tail))
}
