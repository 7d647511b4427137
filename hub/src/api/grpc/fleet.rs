//! The services about nodes, and those that nodes call.

use super::{Outgoing, done, incoming, outgoing, service};
use muster_proto::v1::*;
use tokio_stream::StreamExt;
use tonic::Streaming;

service!(fleet_server::Fleet, |hub, caller| {
    type ListNodesStream = Node;
    fn get_status(_: GetStatusRequest) -> GetStatusResponse = crate::api::status(hub, caller).await?;
    fn list_nodes(_: ListNodesRequest) -> Outgoing<Node> =
        outgoing(caller.stream(tokio_stream::iter(hub.nodes.list(caller).await?).map(Ok))?);
    fn get_node(node: NodeRequest) -> Node = hub.nodes.get(caller, &node.name).await?;
    fn diagnose(node: NodeRequest) -> Diagnosis =
        Diagnosis { json: serde_json::json!(hub.nodes.diagnose(caller, &node.name).await?).to_string() };
    fn drain_node(node: NodeRequest) -> Node = hub.nodes.drain(caller, &node.name).await?;
    fn move_jobs(node: NodeRequest) -> MoveJobsResponse = hub.nodes.move_jobs(caller, &node.name).await?;
    fn resume_node(node: NodeRequest) -> Node = hub.nodes.resume(caller, &node.name).await?;
    fn revoke_node(node: NodeRequest) -> Node = hub.nodes.revoke(caller, &node.name).await?;
    fn check_self(request: CheckSelfRequest) -> CheckSelfResponse = hub.nodes.check_self(caller, request.tools).await?;
    fn leave(request: LeaveRequest) -> LeaveResponse = hub.nodes.leave(caller, request.force).await?;
});

service!(events_server::Events, |hub, caller| {
    type ReadStream = EventPage;
    fn read(request: ReadEventsRequest) -> Outgoing<EventPage> = outgoing(hub.events.read(caller, request).await?);
    fn list_containers(request: ListContainersRequest) -> ListContainersResponse =
        ListContainersResponse { containers: hub.events.list_containers(caller, request.node).await? };
    fn report_containers(report: ReportContainersRequest) -> ReportContainersResponse =
        done(hub.events.report_containers(caller, report).await?);
    fn report_workbench(workbench: ContainerStatus) -> ReportContainersResponse =
        done(hub.events.report_workbench(caller, workbench).await?);
});

service!(node_link_server::NodeLink, |hub, node| {
    type LinkStream = HubMessage;
    type FetchSourceStream = PackChunk;
    type FetchLfsStream = LfsChunk;
    type FetchConversationStream = ConversationChunk;
    type FetchAttachmentStream = AttachmentChunk;
    fn link(messages: Streaming<NodeMessage>) -> Outgoing<HubMessage> = outgoing(hub.links.link(node, incoming(messages)).await?);
    fn fetch_source(request: FetchSourceRequest) -> Outgoing<PackChunk> = outgoing(hub.links.fetch_source(node, request).await?);
    fn fetch_lfs(request: LfsRequest) -> Outgoing<LfsChunk> = outgoing(hub.links.fetch_lfs(node, request).await?);
    fn find_lfs(request: LfsRequest) -> FindLfsResponse = hub.links.find_lfs(node, request).await?;
    fn put_lfs(messages: Streaming<PutLfsRequest>) -> PushLfsResponse = done(hub.links.put_lfs(node, incoming(messages)).await?);
    fn append_log(request: AppendLogRequest) -> AppendLogResponse = hub.links.append_log(node, request).await?;
    fn fetch_secrets(attempt: Attempt) -> FetchSecretsResponse = hub.links.fetch_secrets(node, attempt).await?;
    fn report_egress(report: ReportEgressRequest) -> ReportEgressResponse = done(hub.links.report_egress(node, report).await?);
    fn report_progress(report: ReportProgressRequest) -> ReportProgressResponse =
        done(hub.links.report_progress(node, report).await?);
    fn put_conversation(chunks: Streaming<ConversationChunk>) -> PutConversationResponse =
        done(hub.links.put_conversation(node, incoming(chunks)).await?);
    fn put_artifacts(messages: Streaming<PutArtifactsRequest>) -> PutArtifactsResponse =
        done(hub.links.put_artifacts(node, incoming(messages)).await?);
    fn fetch_conversation(attempt: Attempt) -> Outgoing<ConversationChunk> =
        outgoing(hub.links.fetch_conversation(node, attempt).await?);
    fn fetch_attachment(request: FetchAttachmentRequest) -> Outgoing<AttachmentChunk> =
        outgoing(hub.links.fetch_attachment(node, request).await?);
    fn renew_lease(attempt: Attempt) -> RenewLeaseResponse = done(hub.links.renew_lease(node, attempt).await?);
    fn put_checkpoint(messages: Streaming<PutCheckpointRequest>) -> PutCheckpointResponse =
        done(hub.links.put_checkpoint(node, incoming(messages)).await?);
    fn announce_secrets(request: AnnounceSecretsRequest) -> AnnounceSecretsResponse =
        done(hub.links.announce_secrets(node, request).await?);
    fn finish(messages: Streaming<FinishRequest>) -> FinishResponse = done(hub.links.finish(node, incoming(messages)).await?);
});
