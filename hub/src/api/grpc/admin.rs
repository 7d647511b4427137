//! The services for people, tokens, policy, secrets, repositories, schedules and webhooks.

use super::{Grpc, Outgoing, done, incoming, outgoing, request_info, service, to_status};
use muster_common::base::wire;
use muster_proto::v1::*;
use tonic::{Request, Response, Status, Streaming};

/// Its callers have no certificate yet, or one that has expired.
#[tonic::async_trait]
impl enrolment_server::Enrolment for Grpc {
    async fn enrol(&self, request: Request<EnrolRequest>) -> Result<Response<EnrolResponse>, Status> {
        let origin = request_info(request.extensions()).map_err(to_status)?;
        self.0.membership.enrol(origin, request.into_inner()).await.map(Response::new).map_err(to_status)
    }

    async fn renew(&self, request: Request<RenewRequest>) -> Result<Response<RenewResponse>, Status> {
        let (origin, request) =
            (request_info(request.extensions()).map_err(to_status)?, request.into_inner());
        self.0.membership.renew(origin, request.signing_request).await.map(Response::new).map_err(to_status)
    }
}

service!(access_server::Access, |hub, caller| {
    fn create_token(request: CreateTokenRequest) -> CreateTokenResponse = hub.membership.create_token(caller, request).await?;
    fn list_tokens(_: ListTokensRequest) -> ListTokensResponse =
        ListTokensResponse { tokens: hub.membership.list_tokens(caller).await? };
    fn revoke_token(request: RevokeTokenRequest) -> RevokeTokenResponse =
        done(hub.membership.revoke_token(caller, &request.id).await?);
    fn list_users(_: ListUsersRequest) -> ListUsersResponse =
        ListUsersResponse { users: hub.membership.list_users(caller).await? };
    fn revoke_user(request: RevokeUserRequest) -> RevokeUserResponse =
        done(hub.membership.revoke_user(caller, &request.name).await?);
    fn log_out(_: LogOutRequest) -> LogOutResponse = done(hub.membership.log_out(caller).await?);
    fn allow_user(request: AllowUserRequest) -> AllowUserResponse = done(hub.sign_in.allow(caller, &request.name).await?);
    fn list_teams(_: ListTeamsRequest) -> ListTeamsResponse = ListTeamsResponse { teams: hub.teams.list(caller).await? };
    fn create_team(request: SetTeamRequest) -> Team = hub.teams.create(caller, request).await?;
    fn set_team(request: SetTeamRequest) -> Team = hub.teams.set(caller, request).await?;
    fn remove_team(request: RemoveTeamRequest) -> RemoveTeamResponse = done(hub.teams.remove(caller, request.name).await?);
    fn add_members(request: MembersRequest) -> Team = hub.teams.add_members(caller, request).await?;
    fn remove_members(request: MembersRequest) -> Team = hub.teams.remove_members(caller, request).await?;
});

service!(api_tokens_server::ApiTokens, |hub, caller| {
    fn create(request: CreateApiTokenRequest) -> CreateApiTokenResponse = hub.access.create_api_token(caller, request).await?;
    fn list(_: ListApiTokensRequest) -> ListApiTokensResponse =
        ListApiTokensResponse { tokens: hub.access.list_api_tokens(caller).await? };
    fn revoke(request: RevokeApiTokenRequest) -> ApiToken = hub.access.revoke_api_token(caller, &request.id).await?;
});

service!(audit_server::Audit, |hub, caller| {
    fn list(request: ListAuditRequest) -> ListAuditResponse = hub.access.audit.list(caller, request).await?;
});

service!(policy_server::Policy, |hub, caller| {
    fn get_policy(_: GetPolicyRequest) -> EgressPolicy = hub.policy.get(caller).await?;
    fn set_group(request: SetGroupRequest) -> EgressPolicy = hub.policy.set_group(caller, &request.name, &request.rules).await?;
    fn set_ceiling(request: SetCeilingRequest) -> EgressPolicy = hub.policy.set_ceiling(caller, request.ceiling).await?;
    fn set_secret(request: SetSecretRequest) -> Secret = hub.secrets.set(caller, request).await?;
    fn list_secrets(_: ListSecretsRequest) -> ListSecretsResponse = ListSecretsResponse {
        secrets: crate::api::all_secrets(hub, caller).await?,
        node_only: wire::strings(hub.settings.agents.subscription_keys()),
    };
    fn remove_secret(request: RemoveSecretRequest) -> RemoveSecretResponse =
        done(hub.secrets.remove(caller, &request.name, request.team).await?);
    fn list_repositories(_: ListRepositoriesRequest) -> ListRepositoriesResponse =
        ListRepositoriesResponse { repositories: hub.repositories.list(caller).await? };
    fn set_repository(request: SetRepositoryRequest) -> Repository = hub.repositories.set_repository(caller, request).await?;
    fn remove_repository(request: RemoveRepositoryRequest) -> Removal =
        hub.retention.remove_repository(caller, &request.id).await?;
});

service!(repositories_server::Repositories, |hub, caller| {
    type FindMissingStream = Part;
    fn open(request: OpenRequest) -> OpenResponse = hub.repositories.open_checkout(caller, request).await?;
    fn find_commits(request: FindCommitsRequest) -> FindCommitsResponse = hub.repositories.known_commits(caller, request).await?;
    fn push_pack(messages: Streaming<PushPackRequest>) -> PushPackResponse =
        hub.repositories.push_pack(caller, incoming(messages)).await?;
    fn fetch_remote(request: FetchRemoteRequest) -> FetchRemoteResponse = {
        let fetched = hub.repositories.fetch(caller, &request.url, request.r#ref.as_deref(), &request.omit).await?;
        let (repository, commit) = (fetched.repository.into(), fetched.commit.into());
        FetchRemoteResponse { repository, commit, refs: fetched.refs.into_wire() }
    };
    fn find_missing(request: FindMissingRequest) -> Outgoing<Part> =
        outgoing(hub.repositories.missing_parts(caller, request).await?);
    fn push_lfs(messages: Streaming<PushLfsRequest>) -> PushLfsResponse =
        done(hub.repositories.push_lfs(caller, incoming(messages)).await?);
});

service!(schedules_server::Schedules, |hub, caller| {
    fn add(request: AddScheduleRequest) -> Schedule = hub.schedules.add(caller, request).await?;
    fn list(_: ListSchedulesRequest) -> ListSchedulesResponse =
        ListSchedulesResponse { schedules: hub.schedules.list(caller).await? };
    fn remove(request: RemoveScheduleRequest) -> RemoveScheduleResponse =
        done(hub.schedules.remove(caller, &request.name).await?);
});

service!(webhooks_server::Webhooks, |hub, caller| {
    fn add(request: AddWebhookRequest) -> AddWebhookResponse = hub.webhooks.add(caller, request).await?;
    fn list(_: ListWebhooksRequest) -> ListWebhooksResponse = ListWebhooksResponse { webhooks: hub.webhooks.list(caller).await? };
    fn remove(request: WebhookRequest) -> Webhook = hub.webhooks.remove(caller, request).await?;
    fn test(request: WebhookRequest) -> Webhook = hub.webhooks.test(caller, request).await?;
});
