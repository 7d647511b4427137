//! `muster login`

use crate::Context;
use crate::ui::token::TokenArgs;
use crate::ui::{browser, output};
use anyhow::{Context as _, Result, bail};
use muster_common::base::{files, keys};
use muster_common::client::credentials::{Credentials, EnrolAs};
use muster_common::config::settings::{Settings, values};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use std::io::IsTerminal;
use std::time::{Duration, Instant};

const POLL_EVERY: Duration = Duration::from_secs(1);
/// As long as the hub keeps a code.
const PATIENCE: Duration = Duration::from_secs(600);

/// Log in to a hub, with a token from one of its admins or through its sign-in provider
///
/// With the console's URL it shows a code, which you confirm in a browser on any machine.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster login TOKEN
  muster login - < token.txt
  muster login https://muster.example.com")]
#[command(mut_arg("token", |token| token.value_name("TOKEN|URL").help(
    "From `muster token create`, or - to read it from standard input, or the URL of the hub's console"
)))]
pub(crate) struct Args {
    #[command(flatten)]
    token: TokenArgs,
    /// With a URL, only show the code, and open no browser
    #[arg(long)]
    no_browser: bool,
}

impl Args {
    pub(crate) async fn run(mut self, context: Context) -> Result<u8> {
        if self.token.token.contains("://") {
            let console = Console::at(&self.token.token, &context.settings)?;
            self.token.token =
                console.confirmed_token(!self.no_browser && std::io::stderr().is_terminal()).await?;
        }
        let token = self.token.read()?;
        // Before the token is spent.
        files::create_private_folder(context.home.path())?;
        let login = Credentials::enrol(&token, EnrolAs::Person).await?;
        if let Some(kept) = login.log_in(&context.home)? {
            output::say(&format!("the login to your other hub is now in {}", kept.display()));
        }
        let json = json!({"name": login.name, "role": login.role});
        output::either(context.json, &json, &format!("logged in as {} ({})", login.name, login.role))
    }
}

/// Its certificate vouches for the token, and the token for the hub's own authority.
struct Console {
    client: reqwest::Client,
    site: String,
}

#[derive(Deserialize)]
struct Device {
    secret: String,
    code: String,
    url: String,
}

#[derive(Deserialize)]
struct Polled {
    token: Option<String>,
}

/// The hub may be restarting, so the call is worth another try.
#[derive(Debug)]
struct Away;

impl std::fmt::Display for Away {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("the hub's console does not answer; check the URL, and whether `extra_ca` must name its authority")
    }
}

impl Console {
    fn at(url: &str, settings: &Settings) -> Result<Self> {
        let site = reqwest::Url::parse(&values::secure_url(url)?)?.origin().ascii_serialization();
        let trusted =
            [keys::read_extra_ca(&settings.extra_ca)?, rustls_native_certs::load_native_certs().certs]
                .concat();
        let client = reqwest::Client::builder()
            .tls_backend_preconfigured(keys::client_config(trusted)?)
            .redirect(reqwest::redirect::Policy::none())
            .timeout(Duration::from_secs(30));
        Ok(Self { client: client.build()?, site })
    }

    async fn post<T: DeserializeOwned>(&self, path: &str, form: String) -> Result<T> {
        let request = self.client.post(format!("{}{path}", self.site)).body(form);
        let sent = request.header("content-type", "application/x-www-form-urlencoded").send().await;
        let response = sent.context(Away)?;
        if response.status().is_server_error() {
            return Err(anyhow::anyhow!("it answers {}", response.status()).context(Away));
        }
        let answer: Value =
            serde_json::from_slice(&response.bytes().await.context(Away)?).unwrap_or_default();
        if let Some(refusal) = answer["error"].as_str() {
            bail!("{refusal}");
        }
        serde_json::from_value(answer).ok().with_context(|| {
            format!("{} is not the console of a hub that signs people in; check the URL, or ask an admin for a token", self.site)
        })
    }

    async fn confirmed_token(&self, opens_browser: bool) -> Result<String> {
        let Device { secret, code, url } = self.post("/oidc/device", String::new()).await?;
        output::say(&format!("open {url} in a browser, and enter the code {code}"));
        if opens_browser {
            browser::open(&format!("{url}?code={code}"));
        }
        let (_waiting, began) = (output::Spinner::new("waiting for the browser"), Instant::now());
        loop {
            tokio::time::sleep(POLL_EVERY).await;
            match self.post("/oidc/token", format!("secret={secret}")).await {
                Ok(Polled { token: Some(token) }) => return Ok(token),
                Ok(_) => {}
                Err(error) if error.is::<Away>() && began.elapsed() < PATIENCE => {}
                Err(error) => return Err(error),
            }
        }
    }
}
