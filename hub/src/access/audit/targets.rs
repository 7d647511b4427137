//! What the audit log says of each request. A field that may hold a secret is never copied, and neither is a name
//! that is not valid, which may be a secret in the wrong place.

use crate::repos::forge::ForgeUrl;
use muster_common::base::ids::{self, JobId, Name, RepositoryId, SecretName};
use muster_common::git::url;
use muster_common::network::Selector;
use muster_proto::v1::{self as proto, Words};
use std::fmt::Display;
use std::str::FromStr;

#[derive(Default)]
pub(crate) struct AuditTarget {
    pub(super) target: String,
    pub(super) detail: String,
    pub(super) is_start_of_job_id: bool,
}

impl AuditTarget {
    pub(crate) fn named(target: impl Display) -> Self {
        Self { target: target.to_string(), ..Self::default() }
    }

    fn valid<T: FromStr + Display>(text: &str) -> Self {
        text.parse::<T>().map(Self::named).unwrap_or_default()
    }

    pub(crate) fn job(prefix: &str) -> Self {
        let is_start_of_job_id = id(prefix).is_some() && prefix.parse::<JobId>().is_err();
        Self { is_start_of_job_id, ..Self::named(id(prefix).unwrap_or_default()) }
    }

    fn new_job(by: &Name, request_key: &str) -> Self {
        if request_key.is_empty() {
            Self::default()
        } else {
            Self::named(JobId::for_request(by, request_key))
        }
    }

    /// Adds `name=value` to the detail, if there is a value.
    pub(crate) fn with(mut self, name: &str, value: Option<impl Display>) -> Self {
        if let Some(value) = value {
            self.detail += &format!("{}{name}={value}", if self.detail.is_empty() { "" } else { " " });
        }
        self
    }

    /// The same for a list that replaces another.
    fn with_new<T: FromStr + Display>(self, name: &str, list: &Option<Words>) -> Self {
        self.with(name, list.as_ref().map(|list| joined::<T>(&list.words).unwrap_or_default()))
    }
}

fn id(prefix: &str) -> Option<&str> {
    Some(prefix).filter(|prefix| prefix.len() <= 12 && ids::is_id_prefix(prefix))
}

fn word(text: &str) -> Option<Name> {
    text.parse().ok()
}

fn joined<T: FromStr + Display>(words: &[String]) -> Option<String> {
    let valid: Vec<_> = words.iter().filter_map(|word| Some(word.parse::<T>().ok()?.to_string())).collect();
    (!valid.is_empty()).then(|| valid.join(","))
}

/// A request that changes something.
pub(crate) trait AuditedRequest {
    fn subject(&self, by: &Name) -> AuditTarget;
}

macro_rules! changes {
    ($($request:ident: |$it:pat_param, $by:pat_param| $subject:expr;)+) => {$(
        impl AuditedRequest for proto::$request {
            fn subject(&self, $by: &Name) -> AuditTarget {
                let $it = self;
                $subject
            }
        }
    )+};
}

changes! {
    SubmitRequest: |it, by| {
        let spec = it.spec.as_ref();
        AuditTarget::new_job(by, &it.request_key)
            .with("isolation", spec.and_then(|spec| word(&spec.isolation)))
            .with("secrets", spec.and_then(|spec| joined::<SecretName>(&spec.secrets)))
    };
    RetryRequest: |it, by| AuditTarget::new_job(by, &it.request_key).with("of", id(&it.id));
    ContinueRequest: |it, by| AuditTarget::new_job(by, &it.request_key).with("of", id(&it.id));
    JobRequest: |it, _| AuditTarget::job(&it.id);
    AllowEgressRequest: |it, _| {
        AuditTarget::job(&it.id)
            .with("allow", joined::<Selector>(&it.allow))
            .with("decline", joined::<Selector>(&it.decline))
    };
    PublishRequest: |it, _| AuditTarget::job(&it.id).with("mode", word(it.mode())).with("base", it.base.as_ref());
    ApproveRequest: |it, _| AuditTarget::job(&it.id).with("commit", word(it.commit()));
    MarkPulledRequest: |it, _| AuditTarget::job(&it.id);
    NodeRequest: |it, _| AuditTarget::valid::<Name>(&it.name);
    CheckSelfRequest: |_, by| AuditTarget::named(by);
    LeaveRequest: |it, by| AuditTarget::named(by).with("force", it.force.then_some(true));
    CreateTokenRequest: |it, _| {
        AuditTarget::default().with("role", word(&it.role)).with("name", word(it.name())).with("uses", Some(it.uses))
            .with("all_repositories", it.all_repositories.then_some(true))
    };
    RevokeTokenRequest: |it, _| AuditTarget::named(id(&it.id).unwrap_or_default());
    RevokeUserRequest: |it, _| AuditTarget::valid::<Name>(&it.name);
    CreateLinkRequest: |_, by| AuditTarget::named(by);
    LogOutRequest: |_, by| AuditTarget::named(by);
    CreateApiTokenRequest: |it, _| AuditTarget::default().with("role", word(&it.role)).with("name", word(&it.name));
    RevokeApiTokenRequest: |it, _| AuditTarget::named(id(&it.id).unwrap_or_default());
    SetGroupRequest: |it, _| {
        AuditTarget::valid::<Name>(&it.name).with("rules", Some(joined::<Selector>(&it.rules).unwrap_or_default()))
    };
    SetCeilingRequest: |it, _| AuditTarget::default().with_new::<Selector>("ceiling", &it.ceiling);
    SetSecretRequest: |it, _| {
        AuditTarget::valid::<SecretName>(&it.name)
            .with_new::<Selector>("hosts", &it.hosts)
            .with_new::<Name>("users", &it.users)
    };
    RemoveSecretRequest: |it, _| AuditTarget::valid::<SecretName>(&it.name);
    SetRepositoryRequest: |it, _| {
        AuditTarget::valid::<RepositoryId>(&it.id)
            .with_new::<Name>("users", &it.users)
            .with_new::<Selector>("allow", &it.allow)
            .with_new::<Selector>("setup_allow", &it.setup_allow)
            .with_new::<SecretName>("secrets", &it.secrets)
            .with_new::<SecretName>("setup_secrets", &it.setup_secrets)
            .with_new::<String>("protected", &it.protected)
            .with("allow_build", it.allow_build)
            .with("upstream", it.upstream.as_deref().map(|given| url::canonical(given).unwrap_or_default()))
            .with("fork", it.fork.as_ref())
            .with("base", it.base.as_ref())
    };
    RemoveRepositoryRequest: |it, _| AuditTarget::valid::<RepositoryId>(&it.id);
    FetchRemoteRequest: |it, _| AuditTarget::named(url::canonical(&it.url).unwrap_or_default());
    AddForgeRequest: |it, _| AuditTarget::valid::<ForgeUrl>(&it.url).with("kind", word(&it.kind));
    RemoveForgeRequest: |it, _| AuditTarget::valid::<ForgeUrl>(&it.url);
    AddScheduleRequest: |it, _| AuditTarget::valid::<Name>(&it.name).with("cron", Some(&it.cron));
    RemoveScheduleRequest: |it, _| AuditTarget::valid::<Name>(&it.name);
    SweepRequest: |it, _| {
        AuditTarget::default().with("dry_run", it.dry_run.then_some(true)).with("older_than_ms", it.older_than_ms)
    };
    AddWebhookRequest: |it, _| {
        let origin = crate::automation::webhooks::parse_url(&it.url).ok().map(|url| url.origin().ascii_serialization());
        AuditTarget::valid::<Name>(&it.name).with("origin", origin)
    };
    WebhookRequest: |it, _| AuditTarget::valid::<Name>(&it.name);
}

/// The answer to a change.
pub(crate) trait AuditedResponse {
    /// Of what was changed, if the request could not tell.
    fn id(&self) -> Option<String> {
        None
    }
}

impl AuditedResponse for proto::Job {
    fn id(&self) -> Option<String> {
        Some(self.id.clone())
    }
}

impl AuditedResponse for proto::CreateTokenResponse {
    fn id(&self) -> Option<String> {
        Some(self.token.as_ref()?.id.clone())
    }
}

impl AuditedResponse for proto::CreateApiTokenResponse {
    fn id(&self) -> Option<String> {
        self.token.as_ref()?.id()
    }
}

impl AuditedResponse for proto::ApiToken {
    fn id(&self) -> Option<String> {
        Some(self.id.clone())
    }
}

impl AuditedResponse for () {}
impl<T> AuditedResponse for crate::api::grpc::Items<T> {}

macro_rules! named_by_the_request {
    ($($answer:ident),+) => {$(impl AuditedResponse for proto::$answer {})+};
}

named_by_the_request! {
    AddForgeResponse, AddWebhookResponse, CheckSelfResponse, Egress, EgressPolicy, FetchRemoteResponse,
    LeaveResponse, LogOutResponse, MarkPulledResponse, MoveJobsResponse, Node, Removal, RemoveForgeResponse, RemoveScheduleResponse,
    RemoveSecretResponse, Repository, RevokeTokenResponse, RevokeUserResponse, Schedule, Secret, SignInLink, Webhook
}
