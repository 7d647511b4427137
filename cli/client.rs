//! The command line's connection to its hub.

use anyhow::{Context, Result};
use muster_common::base::files::StateFile;
use muster_common::base::home::Home;
use muster_common::base::wire;
use muster_common::client::connect;
use muster_common::client::credentials::Credentials;
use muster_common::job::Job;
use muster_proto::v1::access_client::AccessClient;
use muster_proto::v1::api_tokens_client::ApiTokensClient;
use muster_proto::v1::audit_client::AuditClient;
use muster_proto::v1::campaigns_client::CampaignsClient;
use muster_proto::v1::console_client::ConsoleClient;
use muster_proto::v1::events_client::EventsClient;
use muster_proto::v1::fleet_client::FleetClient;
use muster_proto::v1::jobs_client::JobsClient;
use muster_proto::v1::policy_client::PolicyClient;
use muster_proto::v1::publishing_client::PublishingClient;
use muster_proto::v1::repositories_client::RepositoriesClient;
use muster_proto::v1::schedules_client::SchedulesClient;
use muster_proto::v1::shell_client::ShellClient;
use muster_proto::v1::triggers_client::TriggersClient;
use muster_proto::v1::upkeep_client::UpkeepClient;
use muster_proto::v1::webhooks_client::WebhooksClient;
use muster_proto::v1::{JobRequest, Words};
use tonic::transport::Channel;

#[derive(Clone)]
pub(crate) struct Client {
    pub login: Credentials,
    channel: Channel,
    /// Whether `muster down` has stopped the hub, so that there is no restart to wait for.
    is_hub_stopped: bool,
}

/// As long as a client waits for one of several hubs to take over.
const RESTART_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(20);

impl Client {
    /// It starts no hub. A command that needs one calls `Context::hub`.
    pub(crate) fn of_login(home: &Home) -> Result<Self> {
        let login = Credentials::load(&home.login_file())?.context(
            "no hub is configured; `muster up` starts one here, and `muster login TOKEN` uses another",
        )?;
        Ok(Self {
            is_hub_stopped: is_own_hub(home, &login) && home.stop_mark().exists(),
            ..Self::with(login)?
        })
    }

    /// Tries again while the hub restarts. The call must be safe to repeat.
    pub(crate) async fn patiently<T, F: Future<Output = Result<T>>>(
        &self,
        call: impl Fn() -> F,
    ) -> Result<T> {
        let (began, mut backoff) =
            (std::time::Instant::now(), muster_common::base::backoff::Backoff::default());
        loop {
            let answer = call().await;
            let passing = answer
                .as_ref()
                .err()
                .and_then(|error| error.downcast_ref())
                .filter(|status| connect::is_transient(status));
            let Some(status) = passing.filter(|_| !self.is_hub_stopped && began.elapsed() < RESTART_TIMEOUT)
            else {
                return answer;
            };
            if backoff.is_fresh() {
                crate::ui::output::say(&format!(
                    "{}; trying again for {} s",
                    connect::explain(status),
                    RESTART_TIMEOUT.as_secs()
                ));
            }
            backoff.pause().await;
        }
    }

    pub(crate) fn with(login: Credentials) -> Result<Self> {
        Ok(Self { channel: connect::authenticated(&login)?, login, is_hub_stopped: false })
    }

    pub(crate) fn access(&self) -> AccessClient<Channel> {
        AccessClient::new(self.channel.clone()).max_decoding_message_size(usize::MAX)
    }

    pub(crate) fn api_tokens(&self) -> ApiTokensClient<Channel> {
        ApiTokensClient::new(self.channel.clone()).max_decoding_message_size(usize::MAX)
    }

    pub(crate) fn audit(&self) -> AuditClient<Channel> {
        AuditClient::new(self.channel.clone()).max_decoding_message_size(usize::MAX)
    }

    pub(crate) fn context(&self) -> muster_proto::v1::agent_context_client::AgentContextClient<Channel> {
        muster_proto::v1::agent_context_client::AgentContextClient::new(self.channel.clone())
    }

    pub(crate) fn events(&self) -> EventsClient<Channel> {
        EventsClient::new(self.channel.clone()).max_decoding_message_size(usize::MAX)
    }

    pub(crate) fn webhooks(&self) -> WebhooksClient<Channel> {
        WebhooksClient::new(self.channel.clone()).max_decoding_message_size(usize::MAX)
    }

    pub(crate) fn console(&self) -> ConsoleClient<Channel> {
        ConsoleClient::new(self.channel.clone())
    }

    pub(crate) fn fleet(&self) -> FleetClient<Channel> {
        FleetClient::new(self.channel.clone())
    }

    /// An explanation has a line for each of thousands of nodes.
    pub(crate) fn jobs(&self) -> JobsClient<Channel> {
        JobsClient::new(self.channel.clone()).max_decoding_message_size(usize::MAX)
    }

    pub(crate) fn policy(&self) -> PolicyClient<Channel> {
        PolicyClient::new(self.channel.clone()).max_decoding_message_size(usize::MAX)
    }

    pub(crate) fn publishing(&self) -> PublishingClient<Channel> {
        PublishingClient::new(self.channel.clone())
    }

    pub(crate) fn repositories(&self) -> RepositoriesClient<Channel> {
        RepositoriesClient::new(self.channel.clone())
    }

    pub(crate) fn schedules(&self) -> SchedulesClient<Channel> {
        SchedulesClient::new(self.channel.clone()).max_decoding_message_size(usize::MAX)
    }

    pub(crate) fn inbox(&self) -> muster_proto::v1::inbox_client::InboxClient<Channel> {
        muster_proto::v1::inbox_client::InboxClient::new(self.channel.clone())
    }

    pub(crate) fn triggers(&self) -> TriggersClient<Channel> {
        TriggersClient::new(self.channel.clone()).max_decoding_message_size(usize::MAX)
    }

    pub(crate) fn campaigns(&self) -> CampaignsClient<Channel> {
        CampaignsClient::new(self.channel.clone()).max_decoding_message_size(usize::MAX)
    }

    pub(crate) fn shell(&self) -> ShellClient<Channel> {
        ShellClient::new(self.channel.clone())
    }

    pub(crate) fn upkeep(&self) -> UpkeepClient<Channel> {
        UpkeepClient::new(self.channel.clone())
    }

    pub(crate) async fn status(&self) -> Result<muster_proto::v1::GetStatusResponse> {
        Ok(self.fleet().get_status(muster_proto::v1::GetStatusRequest {}).await?.into_inner())
    }

    pub(crate) async fn all_nodes(&self) -> Result<Vec<muster_proto::v1::Node>> {
        let nodes = self.fleet().list_nodes(muster_proto::v1::ListNodesRequest {}).await?.into_inner();
        Ok(tokio_stream::StreamExt::collect::<Result<_, _>>(nodes).await?)
    }

    pub(crate) async fn all_repositories(&self) -> Result<Vec<muster_proto::v1::Repository>> {
        Ok(self
            .policy()
            .list_repositories(muster_proto::v1::ListRepositoriesRequest {})
            .await?
            .into_inner()
            .repositories)
    }

    /// `id` may be a unique prefix.
    pub(crate) async fn job(&self, id: &str) -> Result<Job> {
        Ok(self.jobs().get(JobRequest { id: id.to_owned() }).await?.into_inner().try_into()?)
    }
}

/// Whether these are for the hub that runs, or last ran, from this home.
pub(crate) fn is_own_hub(home: &Home, credentials: &Credentials) -> bool {
    muster_hub::Listening::of(home)
        .is_some_and(|own| own.local.authority_sha256 == credentials.hub.authority_sha256)
}

pub(crate) fn words<T: std::fmt::Display>(list: &[T]) -> Words {
    Words { words: wire::strings(list) }
}

/// For a list that stays as it is unless a flag gives a new one.
pub(crate) fn words_if_any<T: std::fmt::Display>(list: &[T]) -> Option<Words> {
    (!list.is_empty()).then(|| words(list))
}

pub(crate) fn own_credentials(home: &Home) -> Result<Credentials> {
    let identity = muster_node::Identity::load(home)?.with_context(|| {
        format!(
            "{} holds no node; run this as the node's user, or enrol one with `muster node join TOKEN`",
            home.path().display()
        )
    })?;
    Ok(identity.credentials)
}

/// A client that speaks as the node. The certificate on disk may have expired.
pub(crate) async fn connect_as(credentials: &Credentials) -> Result<Client> {
    let mut credentials = credentials.clone();
    credentials.renew().await?;
    Client::with(credentials)
}

pub(crate) fn is_revoked(error: &anyhow::Error) -> bool {
    error.downcast_ref().map(tonic::Status::code) == Some(tonic::Code::Unauthenticated)
}
