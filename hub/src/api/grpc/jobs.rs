//! The services for jobs and their results.

use super::{Outgoing, done, incoming, outgoing, service};
use muster_common::base::wire;
use muster_common::config::job_file::MAX_VARIANTS;
use muster_proto::v1::*;
use tokio_stream::StreamExt;
use tonic::Streaming;

service!(jobs_server::Jobs, |hub, caller| {
    type SubmitVariantsStream = Job;
    type ListStream = Job;
    type WatchStream = Job;
    type ReadLogStream = LogChunk;
    type ReadDiffStream = DiffChunk;
    type ReadResultStream = PackChunk;
    type ListResultPartsStream = Part;
    type ReadResultLfsStream = LfsChunk;
    type ReadArtifactStream = ArtifactChunk;
    fn submit(request: SubmitRequest) -> Job = hub.submitter.submit(caller, request).await?.into();
    fn submit_variants(messages: Streaming<SubmitRequest>) -> Outgoing<Job> = {
        let requests = incoming(messages).take(MAX_VARIANTS as usize + 1).collect::<Result<_, _>>().await?;
        outgoing(tokio_stream::iter(hub.submitter.submit_variants(caller, requests).await?).map(Ok))
    };
    fn retry(request: RetryRequest) -> Job = hub.submitter.retry(caller, request).await?.into();
    fn r#continue(request: ContinueRequest) -> Job = hub.submitter.continue_job(caller, request).await?.into();
    fn say(request: SayRequest) -> SayResponse = hub.messages.say(caller, request).await?;
    fn answer(request: SayRequest) -> SayResponse = hub.messages.answer(caller, request).await?;
    fn cancel(job: JobRequest) -> Job = hub.jobs.cancel(caller, &job.id).await?.into();
    fn remove(job: JobRequest) -> Removal = hub.retention.remove_job(caller, &job.id).await?;
    fn get(job: JobRequest) -> Job = hub.jobs.get(caller, &job.id).await?.into();
    fn list(request: ListJobsRequest) -> Outgoing<Job> = outgoing(hub.jobs.list(caller, request).await?);
    fn watch(job: JobRequest) -> Outgoing<Job> = outgoing(hub.jobs.watch(caller, &job.id).await?);
    fn explain(job: JobRequest) -> Explanation = hub.jobs.explain(caller, &job.id).await?;
    fn read_log(request: ReadLogRequest) -> Outgoing<LogChunk> = outgoing(hub.jobs.read_log(caller, request).await?);
    fn take_checkpoint(job: JobRequest) -> TakeCheckpointResponse = hub.jobs.take_checkpoint(caller, &job.id).await?;
    fn read_diff(request: ReadDiffRequest) -> Outgoing<DiffChunk> = outgoing(hub.jobs.read_diff(caller, request).await?);
    fn read_result(request: ReadResultRequest) -> Outgoing<PackChunk> = outgoing(hub.jobs.read_result(caller, request).await?);
    fn list_result_parts(job: JobRequest) -> Outgoing<Part> = outgoing(hub.jobs.list_parts(caller, &job.id).await?);
    fn read_result_lfs(request: ReadResultLfsRequest) -> Outgoing<LfsChunk> =
        outgoing(hub.jobs.read_lfs(caller, &request.id, &request.objects).await?);
    fn read_artifact(request: ReadArtifactRequest) -> Outgoing<ArtifactChunk> = {
        let (_, pieces) = hub.artifacts.read(caller, &request.id, |artifact| artifact.sha256 == request.sha256, 0..u64::MAX).await?;
        outgoing(pieces.map(|data| data.map(|data| ArtifactChunk { data })))
    };
    fn get_egress(job: JobRequest) -> Egress = hub.jobs.egress(caller, &job.id).await?;
    fn allow_egress(request: AllowEgressRequest) -> Egress = hub.jobs.allow_egress(caller, request).await?;
    fn get_receipt(job: JobRequest) -> Receipt = Receipt { json: hub.jobs.receipt(caller, &job.id).await? };
    fn get_usage(request: GetUsageRequest) -> UsageReport = hub.jobs.usage(caller, request).await?;
});

service!(agent_context_server::AgentContext, |hub, caller| {
    fn upload(chunks: Streaming<AttachmentChunk>) -> Attachment = hub.context.upload(caller, incoming(chunks)).await?;
    fn list(_: ListContextRequest) -> ListContextResponse = ListContextResponse { items: hub.context.list(caller).await? };
    fn set(item: ContextItem) -> ContextItem = hub.context.set(caller, item).await?;
    fn remove(item: ContextItem) -> RemoveContextResponse = done(hub.context.remove(caller, item).await?);
});

service!(publishing_server::Publishing, |hub, caller| {
    fn add_forge(request: AddForgeRequest) -> AddForgeResponse = hub.forges.add(caller, request).await?;
    fn list_forges(_: ListForgesRequest) -> ListForgesResponse = ListForgesResponse { forges: hub.forges.list(caller).await? };
    fn remove_forge(request: RemoveForgeRequest) -> RemoveForgeResponse = done(hub.forges.remove(caller, &request.url).await?);
    fn fetch_target(request: FetchTargetRequest) -> FetchTargetResponse = {
        let asked = wire::parse_optional(request.branch)?;
        let (branch, fetched) = hub.repositories.fetch_target(caller, &request.repository, asked.as_ref(), &request.omit).await?;
        FetchTargetResponse { branch: branch.into(), commit: fetched.commit.into(), refs: fetched.refs.into_wire() }
    };
    fn publish(request: PublishRequest) -> Job = hub.publisher.publish(caller, request).await?.into();
    fn approve(request: ApproveRequest) -> Job = hub.publisher.approve(caller, &request.id, request.commit.as_deref()).await?.into();
});

service!(shell_server::Shell, |hub, caller| {
    type OpenStream = ShellOutput;
    type AttachStream = ShellInput;
    fn open(input: Streaming<ShellInput>) -> Outgoing<ShellOutput> = outgoing(hub.shells.open(caller, incoming(input)).await?);
    fn attach(output: Streaming<ShellOutput>) -> Outgoing<ShellInput> =
        outgoing(hub.shells.attach(caller, incoming(output)).await?);
});

service!(upkeep_server::Upkeep, |hub, caller| {
    type CollectGarbageStream = Sweep;
    fn collect_garbage(request: SweepRequest) -> Outgoing<Sweep> = outgoing(hub.retention.collect_garbage(caller, request).await?);
    fn mark_pulled(request: MarkPulledRequest) -> MarkPulledResponse =
        done(hub.retention.mark_pulled(caller, &request.id, &request.commits).await?);
});

service!(inbox_server::Inbox, |hub, caller| {
    fn list(request: ListInboxRequest) -> ListInboxResponse = {
        let (entries, has_more) = hub.inbox.list(caller, request.all).await?;
        ListInboxResponse { entries: entries.into_iter().map(Into::into).collect(), has_more }
    };
    fn dismiss(request: InboxRequest) -> InboxResponse = hub.inbox.dismiss(caller, &request.id).await?;
    fn reject(request: InboxRequest) -> InboxResponse = hub.inbox.reject(caller, &request.id).await?;
});
