//! `muster hub`

mod backup;

use crate::Context;
use crate::client::Client;
use crate::local::daemons;
use crate::ui::output;
use crate::ui::output::Spinner;
use anyhow::{Context as _, Result};
use bytesize::ByteSize;
use muster_common::base::home::Daemon;
use muster_common::base::text::{count, plain_lines};
use muster_common::config::settings::{Settings, values};
use muster_hub::{Ending, Migration};
use serde_json::json;
use std::os::unix::process::CommandExt;

/// Run a hub, back it up, restore it or move it, or print its certificate
#[derive(clap::Subcommand)]
pub(crate) enum Command {
    Serve(Serve),
    Backup(backup::Make),
    Restore(backup::Restore),
    Migrate(Migrate),
    /// Print the certificate of the hub that you are logged in to, for `muster verify --ca`
    #[command(after_help = "Examples:
  muster hub ca > hub.pem")]
    Ca,
}

/// Run the hub in the foreground, and log this MUSTER_HOME in as an admin
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster hub serve
  muster hub serve --listen 0.0.0.0:7411 --advertise hub.example.com:7411
  muster hub serve --database postgres://muster@db.example.com/muster --blobs s3://bucket/muster")]
pub(crate) struct Serve {
    /// Where to listen. Port 0 takes a free port, and keeps it [default: as last time, or 0.0.0.0:7411]
    #[arg(long, value_name = "ADDR", value_parser = values::address)]
    listen: Option<String>,
    /// The web console's address. Port 0 takes a free port, and keeps it [default: as last time, or 127.0.0.1:0]
    #[arg(long, value_name = "ADDR", value_parser = values::address)]
    console: Option<String>,
    /// An address to put in tokens [default: this machine's name and addresses]
    #[arg(long, value_name = "ADDR", value_parser = values::address)]
    advertise: Vec<String>,
    #[command(flatten)]
    stores: Stores,
    #[command(flatten)]
    starter: daemons::Starter,
}

#[derive(clap::Args)]
struct Stores {
    /// A PostgreSQL database, which several hubs may share. Give its password in PGPASSWORD [default: SQLite]
    #[arg(long, value_name = "URL")]
    database: Option<String>,
    /// s3://BUCKET/PREFIX, reached as the AWS_* variables say [default: a folder]
    #[arg(long, value_name = "URL")]
    blobs: Option<String>,
}

/// Move the stopped hub of this MUSTER_HOME to PostgreSQL and S3. Nodes and people stay enrolled
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster hub migrate --database postgres://muster@db.example.com/muster --blobs s3://bucket/muster")]
pub(crate) struct Migrate {
    #[command(flatten)]
    stores: Stores,
}

impl Stores {
    /// They are read here, since clap's message would repeat a password.
    fn put_over(self, settings: &mut Settings) -> Result<()> {
        settings.database =
            self.database.as_deref().map(values::database).transpose()?.or(settings.database.take());
        settings.blobs = self.blobs.as_deref().map(values::bucket).transpose()?.or(settings.blobs.take());
        Ok(())
    }
}

impl Command {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        match self {
            Self::Serve(serve) => serve.run(context).await,
            Self::Backup(backup) => backup.run(context),
            Self::Restore(restore) => restore.run(context),
            Self::Migrate(migrate) => migrate.run(context).await,
            Self::Ca => print_authority(&context),
        }
    }
}

impl Serve {
    async fn run(self, mut context: Context) -> Result<u8> {
        context.settings.listen = self.listen.or(context.settings.listen);
        context.settings.console = self.console.or(context.settings.console);
        if !self.advertise.is_empty() {
            context.settings.advertise = self.advertise;
        }
        self.stores.put_over(&mut context.settings)?;
        let (program, stop) =
            (std::env::current_exe()?, daemons::enter_foreground(&context, Daemon::Hub, self.starter)?);
        let _ = std::fs::remove_file(context.home.stop_mark());
        match muster_hub::serve(&context.home, &context.settings, stop).await? {
            Ending::Stopped => std::process::exit(0),
            // In the same process, with nothing left of what it knew as the leader.
            Ending::Deposed => {
                Err(std::process::Command::new(program).args(std::env::args_os().skip(1)).exec())
                    .context("cannot start again, to stand by")
            }
        }
    }
}

impl Migrate {
    async fn run(self, mut context: Context) -> Result<u8> {
        self.stores.put_over(&mut context.settings)?;
        let spinner = Spinner::new("copying the hub");
        let moved = Migration::run(&context.home, &context.settings).await?;
        drop(spinner);
        output::say("start the hub with the same --database and --blobs, or set them in muster.toml");
        if context.settings.database.is_some() {
            output::say(
                "each further hub needs those too, and the master key, by default MUSTER_HOME/hub/master.key",
            );
        }
        let (rows, blobs) = (count(moved.rows as usize, "row"), count(moved.blobs as usize, "blob"));
        let text = format!("copied {rows} and {blobs} ({})", ByteSize(moved.blob_bytes));
        output::either(context.json, &serde_json::to_value(&moved)?, &text)
    }
}

fn print_authority(context: &Context) -> Result<u8> {
    let login = Client::of_login(&context.home)?.login;
    if context.json {
        output::json(&json!({"certificate": login.authority_pem, "sha256": login.hub.authority_sha256}))?;
    } else {
        output::bytes(format!("{}\n", plain_lines(&login.authority_pem)).as_bytes())?;
    }
    Ok(0)
}
